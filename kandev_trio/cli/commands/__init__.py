"""The verbs, each with its flags. They ask a `Port`, and print through `render`.

A command imports only the module of its own verb. What a verb's module imports is therefore part
of its start-up time.
"""
