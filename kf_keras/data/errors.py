"""The exceptions of the dataset loaders."""


class DataError(Exception):
    """A data file is missing, truncated or invalid. The message names the file and the fix."""


class DataMissing(DataError):
    """A data file does not exist, or cannot be read or downloaded."""


def make_invalid_file_error(source_name: object, problem: str) -> DataError:
    """Create the error for a file that exists but has invalid content.

    Args:
        source_name: The file's path or description.
        problem: A phrase that follows `source_name` in the message, such as "has no rows".

    Returns:
        The exception to raise.
    """
    return DataError(f"{source_name} {problem}. Replace it with the publisher's file.")
