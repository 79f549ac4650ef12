"""A snapshot in an OCI registry: an artifact whose config is `snapshot.json`, and whose layers are its blobs."""

from contextlib import aclosing, suppress
from functools import partial

import msgspec

from agentenv.errors import Invalid
from agentenv.images import oci
from agentenv.images.credentials import Credentials
from agentenv.images.reference import Reference
from agentenv.images.registry import Documents, Refused, Repository, open_manifest
from agentenv.images.settings import ResolverConfig
from agentenv.images.snapshot_file import MANIFEST, Part, Parts

CONFIG_TYPE = "application/vnd.agentenv.snapshot.v1+json"
BLOB_TYPE = "application/vnd.agentenv.snapshot.blob.v1"
UPLOAD_SECONDS_MAX = 24 * 3600  # For one blob. One that stalls fails much sooner.


async def pull(reference: Reference, config: ResolverConfig, credentials: Credentials | None) -> Parts:
    """A part that is not read is not downloaded."""
    async with open_manifest(reference, config, credentials, Documents()) as (repository, content):
        manifest = oci.decode(content, oci.Manifest, "the manifest")
        if not manifest.config or manifest.config.media_type != CONFIG_TYPE:
            raise Invalid(f"{reference} is no exported snapshot; to run an image, use /sandboxes-cold")
        yield Part.of(MANIFEST, await oci.checked(repository, manifest.config))
        for each in manifest.layers or ():
            yield Part(each.digest, each.size, partial(repository.read, oci.Layer(each.digest, each.size, "")))


async def push(parts: Parts, reference: Reference, config: ResolverConfig, credentials: Credentials | None) -> str:
    """Returns the manifest's digest. That is written last, so the tag never leads to a part of a snapshot."""
    if not reference.registry or reference.digest:
        raise Invalid(f"to push, name a registry and no digest, as in registry.example.com/name:tag, not {reference}")
    (reference,) = reference.candidates(config)
    async with aclosing(parts), aclosing(_Target(reference, config, credentials, Documents())) as target:
        pushed = []
        async for part in parts:
            if part.name == MANIFEST:
                content = b"".join([piece async for piece in part.read()])
                pushed.append(await target.put_blob(Part.of(oci.digest_of(content), content), CONFIG_TYPE))
            else:
                pushed.append(await target.put_blob(part, BLOB_TYPE))
        manifest = {"schemaVersion": 2, "mediaType": oci.IMAGE_MANIFEST, "config": pushed[0], "layers": pushed[1:]}
        await target.put_manifest(content := msgspec.json.encode(manifest))
    return oci.digest_of(content)


class _Target(Repository):
    verb, scope = "push", "pull,push"
    odd_refusal = "the registry refuses it; it must take OCI artifacts"

    async def put_blob(self, part: Part, media_type: str) -> dict[str, object]:
        """Returns its descriptor."""
        if not await self._has(part.name):
            await self._retrying(partial(self._upload, part), UPLOAD_SECONDS_MAX)
        return {"mediaType": media_type, "digest": part.name, "size": part.size}

    async def put_manifest(self, content: bytes) -> None:
        path, kind = f"manifests/{self.reference.tag}", {"Content-Type": oci.IMAGE_MANIFEST}
        await (await self._retrying(partial(self._request, "PUT", path, kind, content))).aclose()

    async def _has(self, digest: str) -> bool:
        with suppress(Refused):  # A store whose URL is signed for a GET denies a HEAD. A real denial comes again.
            await self._headers("HEAD", f"blobs/{digest}", {})
            return True
        return False

    async def _upload(self, part: Part) -> None:
        """The first request also renews a token, which the second could not: its body is a stream."""
        begun, url = await self._located_request("POST", "blobs/uploads/", {})
        await begun.aclose()
        await self._check_writes_to(url := url.join(begun.headers.get("Location", "")))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(part.size)}
        url = url.copy_with(query=b"&".join(filter(None, (url.query, f"digest={part.name}".encode()))))
        async with aclosing(part.read()) as pieces:
            response = await self._hosts.send("PUT", url, headers | self._authorization(url), content=pieces)
        await (await self._successful(response)).aclose()

    async def _login(self) -> Credentials | None:
        """Never the operator's: every team could then replace the images that the others start."""
        return self._credentials
