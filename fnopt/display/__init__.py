"""How fnopt's objects print, and how they look in a notebook and in Treescope.

Start with `views`, which turns each object into an `outline`, a tree of table rows. `markup` renders that as HTML, and
`scope` for Treescope. `text` has the `repr`s, and `facts` describes single leaves for all of them. The classes call
these renderers through `fnopt.params.displayable`.
"""
