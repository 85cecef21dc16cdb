import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "features"))

from feature_kit import host  # noqa: F401
