"""Experiment files, resolved once; running their variants in fresh processes; resume and bisect."""
