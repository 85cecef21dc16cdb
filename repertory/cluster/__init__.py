"""Several hosts on Ray, over one PostgreSQL. It needs `pip install 'repertory[ray]'`."""

from repertory.cluster.system import Cluster

__all__ = ["Cluster"]
