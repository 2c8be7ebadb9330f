"""scripts/gpu-check. These modules start and watch the jobs, and ranks/ is what the jobs run.

Only the ranks import a framework, so that no hang in one can hold up the whole run.
"""
