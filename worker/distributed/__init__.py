"""Devices, the mesh, collectives and the link between pipeline stages."""
