"""The views, with one module for each topic.

A view has three parts, all in its topic's module: a `View` class that draws it, a public function
that `armillary.views` exports, and an entry in the module's `menu`, which the explorer shows.
"""
