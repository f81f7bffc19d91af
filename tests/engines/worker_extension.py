"""An extension of vLLM's worker, with which tests change its pace and look at its weights."""

import copy
import time


class StandInSpeculativeConfig:
    def __init__(self, draft_model_config):
        self.draft_model_config = draft_model_config

    def __getattr__(self, name):
        return None


class Extension:
    def slow_down(self, seconds):
        """Keeps a small model's requests in flight for as long as a large one's."""
        execute = type(self).execute_model

        def slowly(*arguments, **options):
            time.sleep(seconds)
            return execute(self, *arguments, **options)

        self.execute_model = slowly

    def add_stand_in_draft(self):
        """The CPU runner has no MTP. As on a GPU, only vLLM's own reload undoes a sleep's loss."""
        sleep, reload = self.sleep, self.reload_weights

        def sleeping(level):
            self.has_draft &= level < 2
            return sleep(level)

        def reloading(*arguments, **options):
            self.has_draft = True
            return reload(*arguments, **options)

        self.sleep, self.reload_weights, self.has_draft = sleeping, reloading, True
        self.vllm_config = copy.copy(self.vllm_config)
        draft = copy.copy(self.model_config)
        self.vllm_config.speculative_config = StandInSpeculativeConfig(draft)

    def holds_its_draft(self):
        return [self.has_draft]
