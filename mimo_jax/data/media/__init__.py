"""Images, video and audio: from files and content parts to tokens, and to the inputs of the encoders."""
