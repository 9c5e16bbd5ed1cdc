"""The layers that models share. They declare their weights' shapes and axes; `loading` fills them."""
