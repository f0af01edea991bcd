"""The diagnosis: experiments that attribute errors to the model or the data, fixes and findings."""
