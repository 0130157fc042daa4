"""Templates for the files whose tokenizer.chat_template is only a name that llama.cpp knows."""

_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MISTRAL_V7 = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}[SYSTEM_PROMPT]SPACE{{ message.content }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'user' %}[INST]SPACE{{ message.content }}[/INST]"
    "{% elif message.role == 'assistant' %}SPACE{{ message.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)

NAMED_TEMPLATES = {
    "chatml": _CHATML,
    "mistral-v7": _MISTRAL_V7.replace("SPACE", " "),
    "mistral-v7-tekken": _MISTRAL_V7.replace("SPACE", ""),
}
