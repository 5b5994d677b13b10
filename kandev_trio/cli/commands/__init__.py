"""What the verbs do. Each is written against a `Port`, and prints through `render`.

It may import `render`, `api`, `support` and `model`.
"""
