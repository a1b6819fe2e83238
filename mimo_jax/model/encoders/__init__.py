"""The encoders of images, video and audio (report, section 2). They turn items into embeddings."""
