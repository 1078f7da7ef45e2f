"""`evaluate`: whether an NLA is any good, measured against floors and with intervals."""
