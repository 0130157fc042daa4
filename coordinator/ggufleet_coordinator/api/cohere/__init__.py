"""The reranking API of Cohere, which Jina, vLLM and llama-server share."""
