"""Each model's text side, which is built from the vocabulary that its workers announce."""

import asyncio
import weakref

from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet.v1.worker_pb2 import Hello
from ggufleet_coordinator.grammar.compiler import Compiler
from ggufleet_coordinator.text.pooled_inputs import InputLayout
from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.workers.catalog import ModelFile


class ModelText:
    """A model file's tokenizer, template, markup and grammars, which can take a second to build."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer = Tokenizer(vocabulary)
        self.template = ChatTemplate(self.tokenizer)
        self.markup = Markup(self.tokenizer, self.template)
        self.grammars = Compiler(self.tokenizer)


class ModelTexts:
    """Keeps a ModelText, or a pooling model's InputLayout, for as long as its pool lives.

    Pools of one file share one.
    """

    def __init__(self) -> None:
        self._by_pool = weakref.WeakKeyDictionary[ModelFile, ModelText | InputLayout]()
        self._by_file = weakref.WeakValueDictionary[str, ModelText | InputLayout]()
        self._building = asyncio.Lock()

    async def load(self, pool: ModelFile, hello: Hello) -> None:
        """Raises ModelError if the vocabulary cannot be used."""
        async with self._building:
            text = self._by_file.get(pool.fingerprint)
            if text is None:
                text = await asyncio.to_thread(_build, hello)
            self._by_pool[pool] = self._by_file[pool.fingerprint] = text

    def __getitem__(self, pool: ModelFile) -> ModelText:
        text = self._by_pool[pool]
        assert isinstance(text, ModelText)
        return text

    def layout(self, pool: ModelFile) -> InputLayout:
        layout = self._by_pool[pool]
        assert isinstance(layout, InputLayout)
        return layout

    def tokenizer(self, pool: ModelFile) -> Tokenizer:
        return self._by_pool[pool].tokenizer


def _build(hello: Hello) -> ModelText | InputLayout:
    return (InputLayout if hello.HasField("pooling") else ModelText)(hello.vocabulary)
