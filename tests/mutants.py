"""Plant plausible bugs one at a time, and check that a test fails for each.

Run `python -m tests.mutants` from the repository's root. It works on a copy. Arguments such as
`kernels/conv` keep only the bugs in files whose paths start with them.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

#: The file, the right code, the wrong code, and the tests that should notice.
MUTANTS = [
    (
        "training/totals.py",
        "[by_key[number] for number in range(classes)]",
        "list(by_key.values())",
        "training/test_losses.py -k with_keys",
    ),
    (
        "analysis/attribution.py",
        "jnp.where(are_logits, 0, 0.5)",
        "0",
        "analysis/test_inside.py -k pooled",
    ),
    (
        "analysis/receptive.py",
        "spans, map(Fraction, lengths, cells))\n    return UNKNOWN",
        "spans, map(Fraction, lengths, cells))\n    return field",
        "analysis/test_summary.py -k blank",
    ),
    (
        "core/combinators.py",
        "arrays = tuple(map(widen, arrays))",
        "pass",
        "layers/test_precision.py -k gate",
    ),
    (
        "core/container.py",
        "fingerprint, structure, *leaves",
        "fingerprint, structure",
        "core/test_init.py -k own_input",
    ),
    (
        "core/fingerprint.py",
        "if type(value) is tuple:",
        "if type(value) in (tuple, list):",
        "core/test_ops.py -k could_change",
    ),
    ("core/layer.py", " or copy.apply is not original.apply", "", "core/test_ops.py -k inherits"),
    (
        "core/matching.py",
        "lambda path, leaf: leaf.without_weights or leaf",
        "lambda path, leaf: leaf",
        "core/test_with_weights.py -k fresh",
    ),
    (
        "core/wrappers.py",
        "jax.checkpoint(afresh(inner.apply))",
        "jax.checkpoint(inner.apply)",
        "core/test_combinators.py -k reads_now",
    ),
    (
        "data/classes.py",
        "if not _is_unlabelled(names)]",
        "if names & set(own)]",
        "data/test_classes.py -k one_class",
    ),
    ("data/depth.py", "_tag(image, _BITS_PER_SAMPLE) or 16", "16", "data/test_images.py -k viewer"),
    (
        "data/depth.py",
        "(first, second) if big_endian else (second, first)",
        "(first, second)",
        "data/test_images.py -k 16_bits",
    ),
    (
        "data/partition.py",
        "<= _MOST_RARE_CLASSES",
        "<= 10**9",
        "data/test_splitting.py -k unbiased",
    ),
    (
        "data/splitting.py",
        "return Rows(array, indices)",
        "return array[indices]",
        "data/test_splitting.py -k disk",
    ),
    ("data/masks.py", '"NEAREST"', '"BICUBIC"', "data/test_masks.py -k keep_their_values"),
    ("data/partition.py", "np.isin(groups, order", "np.isin(strata, order", "data/test_folds.py"),
    ("data/stream.py", "seed=None, members=None", "members=None", "data/test_files.py -k balanced"),
    ("data/viewing.py", '5: "TRANSPOSE"', '5: "TRANSVERSE"', "data/test_images.py -k orientation"),
    (
        "io/correspondence.py",
        "second: first)",
        "second: second)",
        "models/test_to_torch.py -k biases",
    ),
    (
        "io/files.py",
        "[name, array.dtype.name, array.shape]",
        "[name]",
        "io/test_files.py -k dtypes_and_shapes",
    ),
    (
        "io/onnx/folding.py",
        "gain, shift - mean * gain",
        "gain, shift - mean",
        "io/onnx/test_layers.py -k resnet",
    ),
    (
        "io/onnx/kernels.py",
        '("LSTM", (0, 3, 1, 2))',
        '("LSTM", (0, 1, 2, 3))',
        "io/onnx/test_layers.py -k carry",
    ),
    (
        "io/onnx/rules/products.py",
        '"SAME_UPPER"',
        '"SAME_LOWER"',
        "io/onnx/test_free_size.py -k same_padding",
    ),
    (
        "io/state_dict.py",
        "(is_pytorchs or not are_sorted)",
        "True",
        "models/test_state_dict.py -k without_biases",
    ),
    (
        "io/state_dict.py",
        "== at_shortcut]",
        "!= at_shortcut]",
        "models/test_state_dict.py -k bottleneck",
    ),
    ("kernels/activations.py", "(x > 0) & (x < 6)", "x > 0", "kernels/test_norm.py -k whole_line"),
    (
        "kernels/block.py",
        ' or self.prologue.norm == "batch")',
        ")",
        "layers/test_transformations.py -k batch_norm",
    ),
    (
        "kernels/cells.py",
        "d_candidate * reset]",
        "d_candidate]",
        "kernels/test_recurrence.py -k gru",
    ),
    (
        "kernels/compiler/control.py",
        "Tail(width - whole)",
        "Tail(width - whole + 1)",
        "kernels/test_guards.py -k strays",
    ),
    (
        "kernels/compiler/frame.py",
        "c_void_p * 8",
        "c_void_p * 9",
        "kernels/test_portability.py -k header",
    ),
    (
        "kernels/compiler/runtime.py",
        ".add_atomically(1) < _CLOSED",
        ".add_atomically(1) < 2 * _CLOSED",
        "kernels/test_guards.py -k late",
    ),
    (
        "kernels/compiler/runtime.py",
        "total.value % own_length",
        "total.value % length",
        "kernels/test_guards.py -k strays",
    ),
    (
        "kernels/conv/evenness.py",
        "_MOST_CONTRAST = 2.0**13",
        "_MOST_CONTRAST = 2.0**60",
        "kernels/test_conv.py -k bad_pixel",
    ),
    (
        "kernels/conv/product.py",
        "for spare in range(MOST_ROWS)",
        "for spare in range(0)",
        "kernels/test_guards.py -k strays",
    ),
    (
        "kernels/conv/depthwise.py",
        "place - target * run.stride",
        "place - target",
        "kernels/test_conv.py -k depthwise_runs",
    ),
    (
        "kernels/gate.py",
        "where(gate.equals(0), 0,",
        "where(gate < 0, 0,",
        "kernels/test_gate.py -k dropped",
    ),
    (
        "core/repeats.py",
        "state if updated is None else updated",
        "state",
        "core/test_repeats.py -k own",
    ),
    ("kernels/conv/stencil.py", "exact = causal or ", "exact = ", "kernels/test_conv.py -k future"),
    ("kernels/conv/xla.py", "-1).swapaxes(-1, -3)", "-1)", "kernels/test_conv.py -k plain_forms"),
    (
        "kernels/masks.py",
        "_avalanche(_avalanche(position + first) ^ second)",
        "_avalanche(position)",
        "kernels/test_masks.py",
    ),
    (
        "kernels/paired.py",
        'set(cotangents) == {"y"} and',
        '"y" in cotangents and',
        "layers/test_fusion.py -k moments",
    ),
    (
        "kernels/platform.py",
        "if module.lowering_parameters.for_export:",
        "if False:",
        "kernels/test_processes.py -k exported",
    ),
    (
        "kernels/platform.py",
        "devices.num_devices == 1",
        "True",
        "kernels/test_processes.py -k automatic_sharding",
    ),
    (
        "kernels/pool/sliding.py",
        "(value > self._best.value) | value.is_nan()",
        "value > self._best.value",
        "kernels/test_pool.py -k keeps_nan",
    ),
    (
        "kernels/recurrence.py",
        "walk.steps(not self.reverse)",
        "walk.steps(self.reverse)",
        "kernels/test_recurrence.py -k lstm",
    ),
    ("kernels/resize.py", "_BORDER = 2", "_BORDER = 1", "layers/test_augmentation.py -k scipy"),
    (
        "kernels/stream/partials.py",
        "gap * (offsets + moved)",
        "gap * moved",
        "kernels/test_norm.py -k batch_and_group",
    ),
    (
        "kernels/stream/source.py",
        "for axis in range(1, 4):",
        "for axis in range(2, 4):",
        "kernels/test_conv.py -k direct_method",
    ),
    (
        "kernels/upsample.py",
        "margin = factor // 2 if",
        "margin = factor // 3 if",
        "kernels/test_upsample.py -k upsampling",
    ),
    (
        "layers/base.py",
        "return fn(widen(x)).astype(x.dtype) if",
        "return fn(x) if",
        "layers/test_precision.py -k prelu",
    ),
    (
        "layers/dropout.py",
        "mask_shape(x.shape)), boost, 0)",
        "mask_shape(x.shape)), 1.0, 0)",
        "layers/test_cases.py -k coarse_dropout",
    ),
    (
        "layers/fusion.py",
        '"sum": {"activation", "dropout"}',
        '"sum": {"activation", "dropout", "batch_norm"}',
        "layers/test_fusion.py -k neighbours",
    ),
    (
        "layers/fusion.py",
        ' and self.block.prologue.activation == "relu"',
        "",
        "layers/test_fusion.py -k neighbours",
    ),
    (
        "layers/norm.py",
        "var + var / (jnp.asarray(count, var.dtype) - 1)",
        "var",
        "layers/test_cases.py -k batch_norm",
    ),
    (
        "layers/norm.py",
        "decay * old + (1 - decay) *",
        "(1 - decay) * old + decay *",
        "layers/test_cases.py -k batch_norm",
    ),
    (
        "layers/padding.py",
        'if mode == "zeros" else',
        "if mode else",
        "layers/test_precision.py -k replicate",
    ),
    (
        "saving/model_file.py",
        "with_weights(model, params, state), params",
        "model, params",
        "saving/test_round_trip.py -k new_head",
    ),
    (
        "saving/writer.py",
        "self._replaced(layer, made_by.result)",
        "{}",
        "saving/test_own_code.py -k surgery",
    ),
    (
        "sweeps/folds.py",
        "shaped_like(own, largest)",
        "own",
        "sweeps/test_folds.py -k unequal",
    ),
    (
        "sweeps/space.py",
        'REPEATS = ("seed", "fold")',
        'REPEATS = ("seed",)',
        "sweeps/test_folds.py -k easiest",
    ),
    (
        "sweeps/saved_trial.py",
        'header.best_epoch, "best"',
        'header.best_epoch, ""',
        "sweeps/test_open.py -k plots",
    ),
    (
        "sweeps/ranking.py",
        "return failures, stage, unfinished, means",
        "return stage, unfinished, means",
        "sweeps/test_ranking.py -k diverged",
    ),
    (
        "sweeps/tracing.py",
        "if trial not in self.probed:",
        "if trial in self.probed:",
        "sweeps/test_tracing.py -k decay",
    ),
    (
        "training/arrays.py",
        "np.int32 if fits else np.float32",
        "np.int32",
        "training/test_arrays.py -k integers_keep",
    ),
    (
        "training/augment.py",
        "outside[..., None]) if fills else maps",
        "outside[..., None]) if False else maps",
        "training/test_augment.py -k any_encoding",
    ),
    (
        "training/augment.py",
        "-radius) / alpha",
        "-radius) * alpha",
        "training/test_augment.py -k beta",
    ),
    ("training/batches.py", "[*seed, epoch]", "seed", "training/test_fit.py -k shuffle"),
    ("training/carry.py", "[*large, *map(", "[*map(", "training/test_divergence.py -k every_float"),
    (
        "training/checkpoint.py",
        "patience < header.patience",
        "patience > header.patience",
        "training/test_checkpoint.py -k patience",
    ),
    (
        "training/checkpoint.py",
        'seed = settings.pop("seed", 0)',
        "seed = 0",
        "sweeps/test_resume.py -k finished",
    ),
    (
        "training/compiled.py",
        "if has_constants(traced.jaxpr):",
        "if False:",
        "training/test_compiled.py -k changed_in_place",
    ),
    (
        "training/compiled.py",
        "_entries.move_to_end(key)",
        "pass",
        "training/test_compiled.py -k longest_ago",
    ),
    (
        "training/compiled.py",
        "tuple(jax.config.values.items())",
        "()",
        "training/test_compiled.py -k settings_of_jax",
    ),
    (
        "training/tally.py",
        "self.batch_sizes += [batch_size] * steps",
        "self.batch_sizes += [1] * steps",
        "training/test_batches.py -k short",
    ),
    (
        "training/batches.py",
        "np.roll(self.order, -steps, axis=1)",
        "self.order",
        "training/test_fit.py -k steps_per_epoch",
    ),
    (
        "training/loaders.py",
        "dataset.repeat(epoch + 1)[epoch * size :]",
        "dataset",
        "training/test_batches.py -k anew",
    ),
    (
        "training/loop.py",
        "save(stopped_by_callback=True)",
        "save()",
        "training/test_checkpoint.py -k callbacks_stop",
    ),
    (
        "training/totals.py",
        "counts = (rows * of_class).sum(-1)",
        "counts = kept",
        "training/test_losses.py -k exact_over",
    ),
    (
        "training/metrics.py",
        "jnp.maximum(predicted, actual) * (classes != ignore)",
        "kept",
        "training/test_metrics.py -k counted",
    ),
    (
        "training/metrics.py",
        'positives, "right")',
        'positives, "left")',
        "training/test_metrics.py -k tie",
    ),
    (
        "training/objective.py",
        "kept = ~marked",
        "pass",
        "training/test_ignored.py -k count_for_nothing",
    ),
    (
        "training/optimizers.py",
        "state.steps_since_sync == 0, param",
        "state.steps_since_sync >= 0, param",
        "training/test_optimizers.py -k perturbed",
    ),
    (
        "training/probes.py",
        "number.astype(leaf.dtype) if is_counter else leaf",
        "leaf",
        "training/test_identity.py -k boundary",
    ),
    (
        "training/programs.py",
        "stayed_finite(float_vectors(_sums(start)), float_vectors(_sums(end)))",
        "True",
        "training/test_divergence.py -k overflows",
    ),
    (
        "training/scoring.py",
        "if objective.is_built_in or real == count_samples(batch):",
        "if True:",
        "training/test_losses.py -k padding",
    ),
    (
        "training/devices.py",
        "may_alias=False",
        "may_alias=True",
        "training/test_overlap.py -k overwrite",
    ),
    (
        "training/calls.py",
        "carry, _, _ = self._bind(carry, earlier)()",
        "pass",
        "training/test_overlap.py -k overflows",
    ),
    (
        "training/memory.py",
        "if for_trials > room:",
        "if False:",
        "sweeps/test_memory.py -k stated_memory",
    ),
    (
        "training/pools.py",
        "else batch[rows % width]",
        "else batch",
        "training/test_devices.py -k only_its_share",
    ),
    ("training/scoring.py", "leaf[:real]", "leaf", "training/test_batches.py -k list_of_batches"),
    (
        "training/statistics.py",
        "jnp.minimum(1, 1 - shares[i] + _MARGIN)",
        "1",
        "training/test_optimizers.py -k statistics",
    ),
    (
        "training/step.py",
        "fold(as_key(key), carry.step)",
        "as_key(key)",
        "training/test_fit.py -k shuffle",
    ),
    (
        "training/step.py",
        "decay ** after.step.astype",
        "decay ** (after.step + 8).astype",
        "training/test_optimizers.py -k ema",
    ),
    (
        "training/traces.py",
        "tuple(map(_array_key, value.consts))",
        "()",
        "training/test_compiled.py -k todays_values",
    ),
    (
        "analysis/plot.py",
        "actual.argmax(1)",
        "actual.argmin(1)",
        "analysis/test_inside.py -k logit",
    ),
    (
        "models/resnet.py",
        "checked_depths(depths, least=1)",
        "checked_depths(depths)",
        "models/test_architectures.py -k cannot_be_built",
    ),
]


def is_caught(selection, folder):
    command = [sys.executable, "-B", "-m", "pytest", "-x", *f"tests/{selection}".split(" ", 2)]
    status = subprocess.run(command, cwd=folder, capture_output=True).returncode
    # A bug in a kernel may end the process with a signal.
    return status == 1 or status < 0


def main(*prefixes):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(".", copy, ignore=shutil.ignore_patterns(".*", "out"))
        for file, right, wrong, selection in MUTANTS:
            if not file.startswith(prefixes or ""):
                continue
            path = copy / "jaxcnn" / file
            source = path.read_text("utf-8")
            path.write_text(source.replace(right, wrong), "utf-8")
            caught = is_caught(selection, copy)
            path.write_text(source, "utf-8")
            print("caught  " if caught else "SURVIVED", file, right, flush=True)
            survivors += not caught
    sys.exit(survivors > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
