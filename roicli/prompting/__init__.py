"""Any name as a class: the second stage again, on SigLIP (docs/names.md)."""
