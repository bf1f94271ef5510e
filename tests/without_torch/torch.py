raise ModuleNotFoundError("The tests hide PyTorch from the command line, which must not need it.", name="torch")
