"""The automatic scheduler. It only writes directives, as a person could."""
