"""The one declaration of each option that Python and the command line share.

An option's type, default, bounds, description, heading and flag are stated here. They give the
estimator's or function's default, its check, its docstring's Parameters, the command's option
and help, the recipe's key and the site's reference. Nothing here imports a heavy library.
"""
