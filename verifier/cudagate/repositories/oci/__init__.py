"""Container images: registries, OCI layouts and `docker save` archives."""
