"""What can only go wrong on several ranks. Each `case` runs on all of them."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

import models
import outside
import ranks
import weightsync
from counted_walks import counted_walks
from reference import assert_same, frozen, weights_of
from wrappings import fsdp1, fsdp2, gathered_into

HALF = torch.bfloat16
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


@case
def explain_tells_each_rank_the_whole_version_and_its_own_share(folder):
    engine = models.llama(1)
    model = fsdp2(models.with_lora(models.llama()))
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=[url], transport="tcp") as publisher,
    ):
        told = publisher.explain()
        assert told.tensors == {name: (p.dtype, p.shape) for name, p in engine.named_parameters()}
        assert told.merges.keys() == {n for n, _ in model.named_parameters() if "base_layer" in n}
        sent = publisher.publish(1).wait().bytes_sent
    assert told.engines[0].bytes_sent == sent
    assert told.memory_bytes == pytest.approx(sent / dist.get_world_size(), rel=0.2)


def assert_arrives(model, build, expected, **options):
    engine = build(seed=1)
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=[url], **options) as publisher,
    ):
        publisher.publish(1).wait()
    if dist.get_rank() == 0:
        assert_same(engine, expected)


MIXED = MixedPrecision(param_dtype=HALF, reduce_dtype=torch.float32, cast_forward_inputs=True)
HOLDING_GATHERED_COPIES = {
    "fsdp1": functools.partial(fsdp1, mixed_precision=MIXED),
    "fsdp1_flat": functools.partial(fsdp1, mixed_precision=MIXED, use_orig_params=False),
    "fsdp1_zero2": functools.partial(
        fsdp1, mixed_precision=MIXED, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP
    ),
    "fsdp1_unsharded": functools.partial(
        fsdp1, use_orig_params=False, sharding_strategy=ShardingStrategy.NO_SHARD
    ),
    "fsdp2": functools.partial(
        fsdp2, mp_policy=MixedPrecisionPolicy(HALF, torch.float32), reshard_after_forward=False
    ),
}


def publishing_mid_step_sends_master_weights_and_changes_nothing(wrap, lora, folder):
    def build():
        return models.with_lora(models.llama()) if lora else models.llama()

    def train(model, interrupt):
        optimizer, losses = models.optimizer_for(model), []
        for step in range(2):
            expected = weights_of(gathered_into(build(), model), torch.float32)
            torch.manual_seed(step)
            with torch.no_grad():
                models.loss_of(model, 9)
            interrupt(expected)
            loss = models.loss_of(model, step)
            interrupt(expected)
            loss.backward()
            interrupt(expected)
            losses += [models.train_step(model, optimizer, 5 + step), torch.rand(()).item()]
        return losses, frozen(gathered_into(build(), model))

    def publish(expected):
        publisher.publish(1).wait()
        if dist.get_rank() == 0:
            assert_same(engine, expected)
        assert_same(dict(weightsync.full_tensors(model)), expected)

    undisturbed_losses, undisturbed_weights = train(wrap(build()), lambda _: None)
    model, engine = wrap(build()), models.llama(1)
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=[url]) as publisher,
    ):
        losses, weights = train(model, publish)
    assert losses == undisturbed_losses
    assert_same(weights, undisturbed_weights)


for name, wrap in HOLDING_GATHERED_COPIES.items():
    for lora in (False, True):
        CASES[f"publishing_mid_step_is_right_and_harmless-{name}{'-lora' * lora}"] = (
            functools.partial(
                publishing_mid_step_sends_master_weights_and_changes_nothing, wrap, lora
            )
        )


@case
def a_buffer_comes_whole_from_the_lowest_rank(folder):
    for wrap in (fsdp1, fsdp2, lambda model: model):
        model = models.oddities()
        model.steps += dist.get_rank()
        model.layers[1].mask[0, 0] = dist.get_rank()
        assert_arrives(wrap(model), models.oddities, models.oddities())


@case
def replicas_of_shards_send_each_piece_once(folder):
    shape = (2, 2) if dist.get_world_size() == 4 else (dist.get_world_size(), 1)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    hybrid = functools.partial(
        fsdp1,
        process_group=(mesh.get_group("shard"), mesh.get_group("replicate")),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
    )
    expected = weights_of(models.with_lora(models.llama()), torch.float32)
    for wrap in (functools.partial(fsdp2, mesh=mesh), hybrid):
        model = wrap(models.with_lora(models.llama()))
        assert_arrives(model, models.llama, expected, transport="tcp")


@case
def a_subgroup_publishes_while_another_rank_is_the_engine(folder):
    group = dist.new_group(list(range(1, dist.get_world_size())))
    engine = models.llama(1)
    with ranks.engine_on_rank_0(engine) as url:
        if dist.get_rank() > 0:
            model = fsdp1(models.llama(), process_group=group)
            with weightsync.Publisher(model, engines=[url], group=group) as publisher:
                publisher.publish(1)
            assert_same(dict(weightsync.full_tensors(model, group=group)), models.llama())
        dist.barrier()
    if dist.get_rank() == 0:
        assert_same(engine, models.llama())


@case
def a_group_that_lacks_shards_is_refused(folder):
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(weightsync.Error, match="shards on ranks outside the group"):
        weightsync.Publisher(fsdp2(models.llama()), group=alone)


@case
def two_publishers_interleave_and_each_rank_has_its_own_receivers(folder):
    pairs = [(fsdp1(models.llama()), models.llama(1)), (fsdp2(models.gpt2()), models.gpt2(1))]
    receivers = [weightsync.Receiver(engine, listen=None) for _, engine in pairs]
    publishers = [
        weightsync.Publisher(model, engines=[receiver], checkpoints=folder / str(i))
        for i, ((model, _), receiver) in enumerate(zip(pairs, receivers, strict=True))
    ]
    for step in range(3):
        for publisher in publishers:
            publisher.publish(step, save=True)
    for each in publishers + receivers:
        each.close()
    assert_same(pairs[0][1], models.llama())
    assert_same(pairs[1][1], models.gpt2())


@case
def fsdp1_with_unknown_fields_is_gathered_with_a_warning(folder):
    for use_orig_params in (True, False):
        model = fsdp1(models.with_lora(models.llama()), use_orig_params)
        expected = weights_of(models.with_lora(models.llama()), torch.float32)
        with (
            mock.patch(
                "weightsync._model.sharding.fsdp1._read_flat_parameter", side_effect=AttributeError
            ),
            pytest.warns(RuntimeWarning, match="gathers the unit"),
        ):
            assert_arrives(model, models.llama, expected)
        models.train_step(model, models.optimizer_for(model), 0)


@case
def fsdp1_with_a_transposed_parameter_is_gathered_with_a_warning(folder):
    model = models.llama()
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    with pytest.warns(RuntimeWarning, match="not contiguous"):
        assert_arrives(fsdp1(model), models.llama, models.llama())


@case
def a_module_without_its_fsdp_unit_is_refused_unless_it_has_its_shards(folder):
    refused = functools.partial(pytest.raises, weightsync.Error, match="FSDP unit outside")
    for use_orig_params in (True, False):
        model = fsdp1(models.llama(), use_orig_params)
        for _ in range(2):
            for inner in (model.module, model.module.model):
                with refused():
                    weightsync.Publisher(inner)
            models.train_step(model, models.optimizer_for(model), 0)
    model = HOLDING_GATHERED_COPIES["fsdp2"](models.llama())
    assert_same(dict(weightsync.full_tensors(model.model)), models.llama().model)
    models.loss_of(model, 0)
    with refused():
        weightsync.full_tensors(model.model)


@case
def unknown_sharding_is_refused_by_name(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with pytest.raises(weightsync.Error, match=r"terms is placed as \(Partial"):
        weightsync.Publisher({"terms": DTensor.from_local(torch.ones(4, 8), mesh, [Partial()])})


@case
def one_rank_s_failure_reaches_all_and_the_next_publish_works(folder):
    state, engine = frozen(models.llama()), frozen(models.llama(1))
    fault = None

    def tensors():
        if fault == "raises" and is_last_rank():
            raise OSError("the disk is on fire")
        yield from list(state.items())[fault == "differs" and is_last_rank() :]

    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(tensors, engines=[url]) as publisher,
    ):
        fault = "raises"
        with pytest.raises(weightsync.Error, match=r"on rank [1-9]: OSError: the disk is on fire"):
            publisher.publish(1)
        fault = "differs"
        with pytest.raises(weightsync.Mismatch, match=r"different models.*embed_tokens"):
            publisher.publish(2)
        fault = None
        with pytest.raises(weightsync.Error, match=r"called publish\(4\) while rank 0.*\(3\)"):
            publisher.publish(3 + is_last_rank())
        assert_same(engine, models.llama(1))
        publisher.publish(5).wait()
    if dist.get_rank() == 0:
        assert_same(engine, state)


@case
def nan_in_one_shard_is_raised_on_every_rank(folder):
    model = fsdp2(models.llama())
    if is_last_rank():
        model.model.norm.weight.to_local().data[-1] = torch.nan
    with (
        weightsync.Publisher(model, checkpoints=folder) as publisher,
        pytest.raises(weightsync.NonFinite, match=r"model\.norm\.weight holds NaN"),
    ):
        publisher.publish(1, save=True)
    assert not folder.exists()


@case
def an_unreachable_engine_fails_on_every_rank(folder):
    for accepts in (False, True):
        with outside.dead_engine(accepts) as url:
            url = ranks.from_rank_0(url)
            with pytest.raises(weightsync.EngineError, match=url):
                weightsync.Publisher(fsdp2(models.llama()), engines=[url], timeout=1)


@case
def a_failure_that_nobody_waited_on_is_raised_on_every_rank(folder):
    with ranks.engine_on_rank_0(models.llama(1), on_commit=lambda step: 1 / (step % 2)) as url:
        publisher = weightsync.Publisher(fsdp1(models.llama()), engines=[url])
        publisher.publish(2)
        with pytest.raises(weightsync.EngineError, match=r"step 2.*ZeroDivisionError"):
            publisher.publish(3)
        publisher.publish(3).wait()
        publisher.publish(4)
        with pytest.raises(weightsync.EngineError, match=r"step 4.*ZeroDivisionError"):
            publisher.close()


@case
def a_wrong_token_is_an_error_on_every_rank(folder):
    with ranks.engine_on_rank_0(models.llama(1), token="right") as url:
        for token, cause in (("", "needs a token"), ("wrong", "not the engine's")):
            with pytest.raises(weightsync.EngineError, match=cause):
                weightsync.Publisher(models.llama(), engines=url, token=token)
        with weightsync.Publisher(models.llama(), engines=url, token="right") as publisher:
            publisher.publish(1).wait()


@case
def ranks_whose_replicas_differ_are_refused_by_name(folder):
    folder, last = ranks.from_rank_0(folder), dist.get_world_size() - 1
    for name, as_given in (
        ("model.norm.weight", lambda model: model),
        ("model.layers.1.mlp.up_proj.weight", lambda model: model.state_dict()),
    ):
        model = models.llama()
        with weightsync.Publisher(as_given(model), checkpoints=folder) as publisher:
            if is_last_rank():
                model.get_parameter(name).data[-1] += 1
            told = f"ranks 0 and {last} hold different values of {name},"
            with pytest.raises(weightsync.Mismatch, match=told):
                publisher.save(1)
            with pytest.raises(weightsync.Mismatch, match=told):
                weightsync.full_tensors(as_given(model))
    assert not list(folder.glob("step-*"))


@case
def an_adapter_that_each_rank_made_with_its_own_seed_is_refused(folder):
    base = models.llama()
    torch.manual_seed(dist.get_rank())
    with pytest.raises(weightsync.Mismatch, match=r"values of .*q_proj\.weight \(LoRA A\)"):
        weightsync.full_tensors(models.with_lora(base))


@case
def replicas_of_shards_are_compared_too(folder):
    shards = 1 if dist.get_world_size() % 2 else 2
    sizes = dist.get_world_size() // shards, shards
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicas", "shards"))
    model = fully_shard(models.llama(), mesh=mesh)
    assert_same(dict(weightsync.full_tensors(model)), models.llama().state_dict())
    if is_last_rank():
        model.model.norm.weight.data.to_local().add_(1)
    with pytest.raises(weightsync.Mismatch, match=r"different values of model\.norm\.weight"):
        weightsync.full_tensors(model)


@case
def stages_that_each_number_their_layers_from_0_are_refused(folder):
    torch.manual_seed(dist.get_rank())
    with pytest.raises(weightsync.Mismatch, match=r"values of 0\.weight.*pipeline stages must"):
        weightsync.full_tensors(torch.nn.Sequential(torch.nn.Linear(3, 3)))


@case
def running_statistics_may_differ_and_come_from_the_lowest_rank(folder):
    model = torch.nn.BatchNorm1d(3)
    model(torch.randn(4, 3, generator=torch.Generator().manual_seed(dist.get_rank())))
    for given in (model, model.state_dict()):
        assert_same(dict(weightsync.full_tensors(given)), ranks.from_rank_0(model.state_dict()))


@case
def all_ranks_refuse_a_config_even_if_their_own_differ(folder):
    model = models.llama(hidden_act="relu" if dist.get_rank() == 0 else "silu")
    with (
        ranks.engine_on_rank_0(models.llama(1)) as url,
        pytest.raises(weightsync.Mismatch, match='hidden_act is "relu" in the trainer'),
    ):
        weightsync.Publisher(model, engines=url)


@case
def a_skip_needs_to_match_on_one_stage_only(folder):
    model = torch.nn.ModuleDict({f"layer{dist.get_rank()}": torch.nn.Linear(3, 3)})
    with weightsync.Publisher(model, skip=r"layer0\.bias") as publisher:
        assert len(publisher.explain().tensors) == 2 * dist.get_world_size() - 1
    with pytest.raises(weightsync.Error, match="'layer9' in skip matches no tensor"):
        weightsync.Publisher(model, skip="layer9")


@case
def float8_training_is_published_saved_and_resumed(folder):
    folder = ranks.from_rank_0(folder)
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_key_value_heads": 2}

    def trainer(seed):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = models.llama(seed, **sizes)
        convert_to_float8_training(model.model.layers, config=config)
        return fsdp2(model)

    model, engine, expected = trainer(0), models.llama(1, **sizes), models.llama(**sizes)
    assert "Float8" in type(model.model.layers[0].mlp.up_proj.weight.to_local()).__name__
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=url, checkpoints=folder) as publisher,
    ):
        saved = publisher.publish(1, save=True, state={}).wait().checkpoint
    assert_same(type(engine).from_pretrained(saved), expected)
    if dist.get_rank() == 0:
        assert_same(engine, expected)
    for options in ({"state": {}}, {"weights_only": True}):
        resumed = trainer(2)
        weightsync.resume(folder, resumed, **options)
        assert_same(dict(weightsync.full_tensors(resumed)), expected.state_dict())


@case
def fake_quantised_shards_go_out_as_the_forward_pass_uses_them(folder):
    def layer():
        torch.manual_seed(0)
        weights = IntxFakeQuantizeConfig(torch.int4, group_size=8)
        return FakeQuantizedLinear(16, 7, bias=False, weight_config=weights)

    found = dict(weightsync.full_tensors(fully_shard(layer())))
    assert_same(found, {"weight": layer()(torch.eye(16)).T.detach()})


@case
def sharded_models_are_walked_only_after_a_change(folder):
    flat = functools.partial(fsdp1, use_orig_params=False)
    for wrap in (fsdp1, flat, fsdp2, functools.partial(fsdp2, reshard_after_forward=False)):
        model, engine = wrap(models.with_lora(models.llama())), models.llama(1)
        optimizer = models.optimizer_for(model)
        with (
            ranks.engine_on_rank_0(engine, swap="copy") as url,
            weightsync.Publisher(model, engines=url) as publisher,
        ):
            for step in range(4):
                models.train_step(model, optimizer, step)
                with counted_walks() as walked:
                    publisher.publish(step).wait()
                assert step == 0 or not walked, (wrap, step)
            with torch.no_grad():
                models.loss_of(model, 0)  # this may leave gathered copies in the modules
            publisher.publish(4).wait()
            models.train_step(model, optimizer, 5)
            publisher.publish(5).wait()
        expected = gathered_into(models.with_lora(models.llama()), model)
        if dist.get_rank() == 0:
            assert_same(engine, weights_of(expected, torch.float32))


@case
def a_reshard_and_an_offload_need_no_call(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
    model, engine = torch.nn.Linear(12, 12, bias=False), {"weight": torch.zeros(12, 12)}
    model.weight.data = whole.clone()
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=url) as publisher,
    ):
        for step, placement in enumerate([Shard(0), Shard(1), Replicate(), Shard(0), None, None]):
            whole += 1
            if placement is not None:
                sharded = distribute_tensor(whole.clone(), mesh, [placement])
                model.weight = torch.nn.Parameter(sharded)
            elif is_last_rank():  # only this rank's shard moves
                model.weight._local_tensor = model.weight._local_tensor.detach() + 1
            else:
                model.weight._local_tensor.data += 1
            publisher.publish(step).wait()
            assert dist.get_rank() > 0 or torch.equal(engine["weight"], whole), step


@case
def a_change_on_one_rank_is_seen_by_all(folder):
    model = models.with_lora(models.llama())
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    with weightsync.Publisher(model) as publisher:
        first = publisher.publish(1).wait().version_id
        if is_last_rank():
            layer.scale_layer(2)
        with pytest.raises(weightsync.Mismatch, match="the ranks hold different models"):
            publisher.publish(2)
        if not is_last_rank():
            layer.scale_layer(2)
        assert publisher.publish(3).wait().version_id[-8:] != first[-8:]


@case
def a_layer_that_is_replaced_on_one_rank_is_refused(folder):
    model = models.llama()
    mlp = model.model.layers[0].mlp
    own = mlp.up_proj
    with (
        ranks.engine_on_rank_0(models.llama(1)) as url,
        weightsync.Publisher(model, engines=url) as publisher,
    ):
        first = publisher.publish(1).wait().version_id
        if is_last_rank():
            mlp.up_proj = torch.nn.Linear(own.in_features, own.out_features, bias=False)
        for step in (2, 3):
            with pytest.raises(weightsync.Mismatch, match="up_proj"):
                publisher.publish(step)
        mlp.up_proj = own
        assert publisher.publish(4).wait().version_id[-8:] == first[-8:]


@case
def a_rank_that_never_calls_is_an_error_and_not_a_hang(folder):
    group = dist.new_group()  # of its own, as it is of no use afterwards
    publisher = weightsync.Publisher(models.llama(), group=group, timeout=0.5)
    if not is_last_rank():
        with pytest.raises(weightsync.Error, match="did not make this call"):
            publisher.publish(1)
        with pytest.raises(weightsync.Error, match="out of step"):
            publisher.publish(2)
    dist.barrier()
    with pytest.raises(KeyError), publisher:  # leaves with no collective
        raise KeyError


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("world", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_on_every_rank(world, case):
    ranks.assert_passes(__name__, world, case)
