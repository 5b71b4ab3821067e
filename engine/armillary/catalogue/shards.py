"""The name by which `appending` still imports a stored array."""

from armillary.catalogue.arrays import StoredArray as ShardedArray

__all__ = ["ShardedArray"]
