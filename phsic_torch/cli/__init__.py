"""The `phsic` command. Modules here import torch only inside their commands."""
