"""Tool calls and reasoning: how each model writes them, their parser, and their grammar.

Once for a model, Markup (markup.py) finds its Framing and learns its CallFormat from samples. For
a request, history.py fits the earlier turns and call_grammar.py writes the grammar. For a reply,
ReplyParser splits the tokens and ChatConstraint gives the masks.
"""
