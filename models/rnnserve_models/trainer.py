"""Trains the reference model, keeping the best checkpoint and enough state to resume."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import sacrebleu
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor
from torch.nn import functional
from tqdm import tqdm

from rnnserve_models.architecture import Architecture, Schedule, initialise
from rnnserve_models.checkpoint import BOS, EOS, Checkpoint, read_checkpoint, write_checkpoint
from rnnserve_models.corpus import IGNORED, Batch, Pair, learn_pieces, make_batch, plan_epoch
from rnnserve_models.reference import Reference
from rnnserve_models.validation import validate_spec

BEST = "model.safetensors"
PROGRESS = "resume.state"
LONGEST_SENTENCE = 100  # in pieces; longer pairs are left out of training
_WARM_UP = 0.03  # of all updates; the rate then falls linearly to zero
_VALIDATION_BATCH = 100

TextPairs = Sequence[tuple[str, str]]


class Trainer:
    def __init__(self, folder: Path, checkpoint: Checkpoint, schedule: Schedule) -> None:
        self._folder, self._checkpoint, self._schedule = folder, checkpoint, schedule
        self._source = SentencePieceProcessor(model_proto=checkpoint.source_pieces)
        self._target = SentencePieceProcessor(model_proto=checkpoint.target_pieces)
        self._model = Reference(checkpoint.spec, schedule.dropout)
        self._optimiser = torch.optim.Adam(self._model.parameters(), betas=(0.9, 0.98), fused=True)
        self._updates = 0
        self._best_bleu = -1.0

    @classmethod
    def start(
        cls, folder: Path, pairs: TextPairs, architecture: Architecture, schedule: Schedule
    ) -> "Trainer":
        validate_spec(initialise(architecture))
        source = learn_pieces([pair[0] for pair in pairs], architecture.source_vocabulary)
        target = learn_pieces([pair[1] for pair in pairs], architecture.target_vocabulary)
        architecture = dataclasses.replace(
            architecture,
            source_vocabulary=len(SentencePieceProcessor(model_proto=source)),
            target_vocabulary=len(SentencePieceProcessor(model_proto=target)),
        )
        spec = initialise(architecture, schedule.seed)
        folder.mkdir(parents=True, exist_ok=True)
        return cls(folder, Checkpoint(architecture, spec, source, target), schedule)

    @classmethod
    def resume(cls, folder: Path, changes: dict[str, object]) -> "Trainer":
        """Goes on from the last validation, with `changes` made to the saved schedule."""
        checkpoint = read_checkpoint(folder / BEST)
        changes = dict(changes)
        for name, fixed in dataclasses.asdict(checkpoint.architecture).items():
            # A vocabulary may have come out smaller than it was asked for.
            if changes.pop(name, fixed) != fixed and not name.endswith("vocabulary"):
                raise ValueError(f"the run has {name} {fixed}, which resuming cannot change")
        with safe_open(folder / PROGRESS, "pt") as file:
            saved = json.loads(file.metadata()["progress"])
            schedule = Schedule(**saved["schedule"] | changes)
            trainer = cls(folder, checkpoint, schedule)
            trainer._updates, trainer._best_bleu = saved["updates"], saved["best_bleu"]
            for index, weight in enumerate(trainer._model.parameters()):
                weight.data.copy_(file.get_tensor(f"{index}.weight"))
                trainer._optimiser.state[weight] = {
                    name: file.get_tensor(f"{index}.{name}").clone()
                    for name in ("step", "exp_avg", "exp_avg_sq")
                }
        return trainer

    def run(self, pairs: TextPairs, validation: TextPairs) -> float:
        """Trains to the end of the schedule and returns the best validation BLEU."""
        schedule = self._schedule
        usable = [
            pair
            for pair in self._encode(pairs)
            if all(0 < len(side) <= LONGEST_SENTENCE for side in pair)
        ]
        if not usable:
            raise ValueError(f"no pair has 1 to {LONGEST_SENTENCE} pieces on both sides")
        groups = [
            group
            for epoch in range(schedule.epochs)
            for group in plan_epoch(usable, schedule.batch_tokens, schedule.seed + epoch)
        ]
        total = len(groups)
        with tqdm(total=total, initial=self._updates, unit="update", disable=None) as bar:
            for group in groups[self._updates :]:
                loss = self._update(make_batch(group), self._updates / total)
                bar.set_postfix_str(f"loss {loss:.2f}", refresh=False)
                bar.update()
                if self._updates % schedule.validate_every == 0 or self._updates == total:
                    bleu = self._bleu(validation)
                    self._save(bleu)
                    bar.write(
                        f"update {self._updates}/{total}: loss {loss:.2f}, "
                        f"validation BLEU {bleu:.1f} (greedy)"
                    )
        return self._best_bleu

    def _encode(self, pairs: TextPairs) -> list[Pair]:
        sources = self._source.encode([pair[0] for pair in pairs])
        return list(zip(sources, self._target.encode([pair[1] for pair in pairs]), strict=True))

    def _update(self, batch: Batch, done: float) -> float:
        # Seeded by the update, so that a resumed run draws the same dropout.
        torch.manual_seed(self._schedule.seed * 1_000_003 + self._updates)
        rate = min(0.05 + done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
        self._optimiser.param_groups[0]["lr"] = self._schedule.learning_rate * rate
        model = self._model.train()
        readouts, _ = model(batch.source, batch.lengths, batch.inputs)
        real = batch.labels != IGNORED
        loss = functional.cross_entropy(model.logits(readouts[real]), batch.labels[real])
        if not loss.isfinite():
            raise ValueError("the loss is not finite; lower the learning rate")
        self._optimiser.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self._optimiser.step()
        self._updates += 1
        return loss.item()

    def _bleu(self, pairs: TextPairs) -> float:
        encoded = self._encode(pairs)
        texts: list[str] = []
        for start in range(0, len(encoded), _VALIDATION_BATCH):
            batch = make_batch(encoded[start : start + _VALIDATION_BATCH])
            texts += self._target.decode(self._greedy(batch))
        return float(sacrebleu.corpus_bleu(texts, [[pair[1] for pair in pairs]], force=True).score)

    @torch.no_grad()
    def _greedy(self, batch: Batch) -> list[list[int]]:
        model = self._model.eval()
        memory, state = model.encode(batch.source, batch.lengths)
        tokens = torch.full((len(batch.source),), BOS)
        outputs: list[torch.Tensor] = []
        for _ in range(2 * batch.source.shape[1] + 10):
            step = model.step(model.embed(tokens), state, memory)
            tokens = torch.where(tokens == EOS, EOS, model.logits(step.readout).argmax(-1))
            state = step.state
            outputs.append(tokens)
            if (tokens == EOS).all():
                break
        return [
            [token for token in row if token != EOS] for row in torch.stack(outputs, 1).tolist()
        ]

    def _save(self, bleu: float) -> None:
        if bleu >= self._best_bleu:
            self._best_bleu = bleu
            write_checkpoint(self._folder / BEST, self._checkpoint, half=True)
        tensors = {
            f"{index}.{name}": tensor.detach()
            for index, weight in enumerate(self._model.parameters())
            for name, tensor in {"weight": weight, **self._optimiser.state[weight]}.items()
        }
        progress = {
            "updates": self._updates,
            "best_bleu": self._best_bleu,
            "schedule": dataclasses.asdict(self._schedule),
        }
        partial = self._folder / f"{PROGRESS}.partial"
        save_file(tensors, partial, {"progress": json.dumps(progress)})
        partial.replace(self._folder / PROGRESS)
