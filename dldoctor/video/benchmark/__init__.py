"""The decoder benchmark behind `dldoctor backends`."""
