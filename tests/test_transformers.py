"""The callback under the real `Trainer`, with small models of random weights."""

import pytest
import torch
from helpers import flat

import torchreg

transformers = pytest.importorskip("transformers")
from torchreg.transformers import LearnDecay  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.randint(20, (96, 6), generator=torch.Generator().manual_seed(0))


def language_model():
    sizes = {"vocab_size": 20, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 6}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Logger(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        self.logs = getattr(self, "logs", {}) | logs


def train(folder, checkpoint=None):
    torch.manual_seed(0)
    settings = {"num_train_epochs": 10, "learning_rate": 2e-2, "weight_decay": 0.01, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_steps": 7}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=16, **settings, **quiet)
    rows, callbacks = [{"input_ids": ids, "labels": ids} for ids in IDS], [Logger(), LearnDecay()]
    trainer = transformers.Trainer(language_model(), arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer, *callbacks


def test_a_resumed_trainer_run_ends_the_same_and_logs_the_decay(tmp_path):
    whole, logger, callback = train(tmp_path / "whole")
    resumed, _, again = train(tmp_path / "resumed", tmp_path / "whole" / "checkpoint-7")
    torch.testing.assert_close(flat(resumed.model), flat(whole.model))
    assert str(again.result) == str(callback.result)
    assert logger.logs["weight_decay/l2"] == pytest.approx(float(callback.result.weight_decay))
    assert callback.result.weight_decay > 0.1  # the tokens are noise
    assert "risk/variance_reduction" in logger.logs
    fresh = torch.randint(20, (500, 6))
    assert callback.result.risk == pytest.approx(whole.model.eval()(fresh, labels=fresh).loss.item(), rel=0.1)


def test_a_model_output_by_attribute_by_key_and_with_its_own_loss():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))
    data, built_in = [{"input_ids": IDS, "labels": IDS[:, 0] % 2}], torch.nn.CrossEntropyLoss()
    losses = [built_in, None, lambda output, _: output.loss, lambda output, labels: built_in(output.logits, labels)]
    risks = [torchreg.Regularized(model, loss).update(data).risk for loss in losses]
    assert risks == pytest.approx([risks[0]] * 4, rel=1e-4)
