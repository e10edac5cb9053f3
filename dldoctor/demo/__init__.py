"""The small, slow video job that `dldoctor demo` records with and without its fix."""
