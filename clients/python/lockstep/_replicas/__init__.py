"""Several daemons as one: the policy that Client and AsyncClient share. See docs/replicas.md.

`replica_set` is the way in. All else runs on its event loop, and so needs no locks.
"""
