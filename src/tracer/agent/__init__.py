"""The agent that the tracer runs inside a Python job.

It imports no framework, starts no backend and keeps nothing alive. It imports only modules that are built into
the interpreter, so that no file of the job's can be mistaken for one.
"""
