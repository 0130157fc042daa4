"""`helm test`: a reply from each model, and a session. Arguments: ADDRESS KEYS_FILE [CA_FILE]."""

import sys
from pathlib import Path

from ggufleet import Client

address, keys, *authority = sys.argv[1:]
lines = [line.split() for line in Path(keys).read_text("utf-8-sig", "replace").splitlines()]
key = next(words[1] for words in lines if words and not words[0].startswith("#"))

with Client(address, api_key=key, tls_ca=authority[0] if authority else None) as client:
    if not (models := client.models(timeout=30)):
        sys.exit("no model has a worker")
    for model in models:
        text, call = "Once upon a time", {"model": model.name, "timeout": 120}
        if model.task == "embed":
            answer = client.embed(text, **call).vectors[0][:3]
        elif model.task == "rerank":
            answer = client.rerank(text, [text], **call).results[0].relevance_score
        else:
            answer = client.generate(text, max_tokens=8, **call).text
        print(f"{model.name} answers {answer!r}")
    if talker := next((model for model in models if model.task == "generate"), None):
        session = client.sessions.create(model=talker.name, timeout=30)
        client.sessions.delete(session.id, timeout=30)
        print("the session store works")
