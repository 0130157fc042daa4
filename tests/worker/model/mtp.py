"""Qwen3.5 with its MTP block in PyTorch: transformers' layers, joined by the published equation."""

import torch
import transformers

from tests.families import random_weights
from tests.worker.model.checkpoints import transformers_model


class ModelWithMtp(torch.nn.Module):
    """It starts with the weights that `write_variant` converts, under the checkpoint's names."""

    def __init__(self, config):
        super().__init__()
        self.whole = transformers_model(config)
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        settings = transformers.AutoConfig.for_model(**config | one_layer)
        self.mtp = mtp = transformers.AutoModel.from_config(settings).eval()
        width, norm = settings.hidden_size, type(mtp.norm)
        mtp.embed_tokens = None
        mtp.fc = torch.nn.Linear(2 * width, width, bias=False)
        mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden = norm(width), norm(width)
        own = [(name, values) for name, _, values in random_weights(config) if name[:4] == "mtp."]
        mtp.load_state_dict({name[4:]: torch.tensor(values) for name, values in own})

    def hidden(self, tokens):
        """[sequence, position] The model's hidden states, after its last norm."""
        return self.whole.model(tokens, use_cache=False).last_hidden_state

    def block(self, tokens, previous):
        """The block's hidden states, from each token and the hidden state before it."""
        embedded = self.mtp.pre_fc_norm_embedding(self.whole.model.embed_tokens(tokens))
        pairs = torch.cat([embedded, self.mtp.pre_fc_norm_hidden(previous)], dim=-1)
        return self.mtp(inputs_embeds=self.mtp.fc(pairs), use_cache=False).last_hidden_state

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """[draft, token] The logits from which each of `drafts` is drawn, after `tokens`."""
        tokens = torch.tensor([[*map(int, tokens)]])
        previous, found = shifted(self.hidden(tokens)), []
        for draft in drafts:
            last = self.block(tokens, previous)[:, -1:]
            found.append(self.whole.lm_head(last)[0, 0])
            tokens = torch.cat([tokens, torch.tensor([[int(draft)]])], dim=1)
            previous = torch.cat([previous, last], dim=1)
        return torch.stack(found).numpy()


def shifted(hidden):
    """Gives each position the state of the one before it, and the first zeros."""
    return torch.nn.functional.pad(hidden, (0, 0, 1, -1))
