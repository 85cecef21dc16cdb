from feature_kit import host  # noqa: F401
