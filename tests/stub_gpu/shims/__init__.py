"""Each function adapts one module of another library to the stub. site/sitecustomize.py says which.

They use private names, and so hold only for the versions in constraints-gpu.txt.
"""
