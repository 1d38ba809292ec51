"""From a model to plans: joins the frontends, lowering, the backends and the cache."""

from redkiln.compiler.api import build, compile

__all__ = ["build", "compile"]
