"""The config or script that `launch` runs, which its user may edit while it runs."""

from pathlib import Path

from hvdtrain.text import decode_settings

_MOST_BYTES_HANDED_ON = 100_000


class Subject:
    """`words` follow `hvdtrain train`."""

    def __init__(self, file: Path, words: list[str], is_script: bool) -> None:
        self.file = file.absolute()
        self.words = words
        self.is_script = is_script
        self._content = self.file.read_bytes()

    @property
    def config_text(self) -> str | None:
        """What the ranks take in the file's place. None for a script, which Python reads itself."""
        if self.is_script or len(self._content) > _MOST_BYTES_HANDED_ON:
            return None
        return decode_settings(self._content, self.file)

    def would_start_changed(self) -> bool:
        try:
            return self.config_text is None and self.file.read_bytes() != self._content
        except OSError:
            return True
