"""All that the tests need from the network. It is fetched once, before they close their way out."""

from agentenv.vmm import interpreter_image
from tests import clients, container_images, distribution, fio, harnesses, prepared, registry, s3
from tests.cluster import programs


def download_all():
    prepared.download()
    with prepared.building("download"):
        interpreter_image.tree(prepared.DEPS)
    for module in (clients, container_images, distribution, fio, harnesses, programs, registry, s3):
        module.download()


if __name__ == "__main__":
    download_all()
    prepared.prepared_store()
