"""Permission rules, such as `shell(git commit *)` and `edit(src/**)`.

`syntax` reads a rule, `shell` reads a command line, and `matching` says which rules fit a request.
Each errs on the safe side: what cannot be read for certain is never allowed by a rule.
"""
