"""An extension of vLLM's worker, with which tests change its pace and look at its draft."""

import time


class Extension:
    def slow_down(self, seconds):
        """Keeps a small model's requests in flight for as long as a large one's."""
        execute = type(self).execute_model

        def slowly(*arguments, **options):
            time.sleep(seconds)
            return execute(self, *arguments, **options)

        self.execute_model = slowly

    def zero_draft(self):
        """vLLM's own reset leaves the draft out."""
        draft = self.get_draft_model()
        for parameter in () if draft is None else draft.parameters():
            parameter.data.zero_()

    def record_proposals(self):
        speculator, self._proposals = self.model_runner.speculator, []

        def recording(*arguments, **options):
            tokens = type(speculator).propose(speculator, *arguments, **options)
            self._proposals += tokens.flatten().tolist()
            return tokens

        speculator.propose = recording

    def recorded_proposals(self):
        return self._proposals
