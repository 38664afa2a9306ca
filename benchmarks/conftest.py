def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="small sizes and no torch.compile")
    parser.addoption("--compile-lists", action="store_true", help="also compile whole tensor lists: very slow")
