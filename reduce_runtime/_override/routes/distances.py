"""Routes."""

from reduce_runtime._override.routes.route import Route

ROUTES: dict[str, Route] = {}
