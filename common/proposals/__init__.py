"""Region proposals that need no network: Selective Search, its cache, and which boxes to keep."""
