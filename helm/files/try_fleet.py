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
        reply = client.generate("Once upon a time", model=model.name, max_tokens=8, timeout=120)
        print(f"{model.name} answers {reply.text!r}")
    session = client.sessions.create(model=models[0].name, timeout=30)
    client.sessions.delete(session.id, timeout=30)
    print("the session store works")
