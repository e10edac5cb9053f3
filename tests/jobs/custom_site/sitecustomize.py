"""A user's sitecustomize module, which `dldoctor run` must not shadow."""

IS_USER_MODULE = True
