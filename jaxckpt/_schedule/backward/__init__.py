"""Using each gradient as soon as the backward pass has made it, so that the whole never exists."""
