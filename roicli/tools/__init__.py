"""The jobs that make one model file from others, or describe one."""
