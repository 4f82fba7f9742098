"""`patch_trl`. TRL has no hook for a sync, so `patch.py` replaces two methods, and `private.py` checks them first."""
