"""Embeds, retrieves, reranks and answers: python examples/retrieval.py [URL]. It needs openai.

ggufleet serve --http-port 8080 chat=hf:HuggingFaceTB/SmolLM2-135M-Instruct \\
    embedder=hf:sentence-transformers/all-MiniLM-L6-v2 \\
    reranker=hf:cross-encoder/ms-marco-MiniLM-L6-v2
"""

import os
import sys
from operator import mul

from openai import OpenAI

DOCUMENTS = [
    "The cafeteria is on the second floor, and closes at three.",
    "Visitors park in the garage on Elm Street.",
    "The office in Lisbon was opened in 2019.",
    "The company's main office is in Helsinki.",
    "Expenses are paid back at the end of each month.",
    "Office chairs can be ordered from the help desk.",
]
QUESTION = "In which city is the company's main office?"

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8080"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("GGUFLEET_API_KEY", "none"))

embedded = client.embeddings.create(model="embedder", input=[QUESTION, *DOCUMENTS])
question, *vectors = (each.embedding for each in embedded.data)

# Vectors have a length of 1, so their dot product is their cosine.
cosines = {text: sum(map(mul, question, v)) for text, v in zip(DOCUMENTS, vectors, strict=True)}
nearest = sorted(cosines, key=cosines.__getitem__, reverse=True)[:3]

# OpenAI has no call for reranking, but its client can post to any route.
body = {"model": "reranker", "query": QUESTION, "documents": nearest, "top_n": 1}
[best] = client.post("/rerank", body=body, cast_to=object)["results"]
source = nearest[best["index"]]
print(f"{source} ({best['relevance_score']:.2f})")

messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
reply = client.chat.completions.create(
    model="chat", messages=messages, temperature=0, max_tokens=20
)
print(reply.choices[0].message.content)
