# Adds an embedding model and a reranker:
# docker compose -f docker-compose.yml -f docker-compose.retrieval.yml up
x-pooling: &pooling
  extends: {file: docker-compose.yml, service: worker}
  # The coordinator and Prometheus find every container that answers to this name.
  networks: {default: {aliases: [worker]}}
  # These two are meant for the chat model.
  environment: {GGUFLEET_CONTEXT: "", GGUFLEET_KV_TOKENS: ""}
  deploy: {replicas: 1}

services:
  embedder:
    <<: *pooling
    command: ["${GGUFLEET_EMBEDDER:-hf:sentence-transformers/all-MiniLM-L6-v2}", --insecure]

  reranker:
    <<: *pooling
    command: ["${GGUFLEET_RERANKER:-hf:cross-encoder/ms-marco-MiniLM-L6-v2}", --insecure]
