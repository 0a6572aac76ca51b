"""What lives as long as the process: connections, children, credentials, catalogues, keys and models.

Each snapshot is reconciled with it, so a reload keeps whatever it does not change.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

from gateway.approvals.memory import Memory
from gateway.approvals.requests import Requests
from gateway.audit.recorder import Recorder
from gateway.audit.strangers import Strangers
from gateway.budget import Budget, OpenCalls
from gateway.catalogue.definitions import DefinitionCache
from gateway.catalogue.imitation import Imitations
from gateway.catalogue.pins import Catalogue, Sightings
from gateway.connections.credentials import PersonalCredentials
from gateway.connections.records import Connections
from gateway.endpoint.resources import MAX_REMEMBERED_NAMES, Claims
from gateway.http.site import Site
from gateway.identity.verifier import Verifier, verifier_of
from gateway.inspection.inspector import DeepScan
from gateway.policy.rates import RateLimiter
from gateway.policy.snapshot import Snapshot
from gateway.shared import Shared
from gateway.upstream.children import Nursery
from gateway.upstream.credentials import Credentials, CredentialSource, signer_of
from gateway.upstream.server import Server, transport_of
from gateway.workers import Workers
from infra.control import ControlState
from infra.keys import Keys
from infra.state import State
from schemas.clock import Clock
from schemas.config import Config
from schemas.config.base import ClientTls
from schemas.log import Log

if TYPE_CHECKING:
    from gateway.relay import Relay

T = TypeVar("T")


@dataclass(frozen=True)
class InForce:
    """A snapshot, with the live things that serve it."""

    snapshot: Snapshot
    site: Site
    recorder: Recorder
    verifier: Verifier
    servers: Mapping[str, Server]
    catalogues: Mapping[str, Catalogue]
    deep: DeepScan | None
    kept: Mapping[str, tuple[object, Any]]  # each live thing by name, with the settings that it was made from
    shared: Shared
    memory: Memory

    @cached_property
    def requests(self) -> Requests:
        return Requests(self.snapshot.config, self.shared, self.recorder)

    @cached_property
    def connections(self) -> Connections:
        return Connections(self.snapshot.config, self.shared, self.recorder)


class Registry:
    def __init__(
        self,
        config: Config,
        keys: Keys,
        control: ControlState,
        log: Log,
        clock: Clock,
        workers: Workers | None = None,
    ) -> None:
        self.control, self.clock = control, clock
        self.shared = Shared(State(config, clock), lambda: self.in_force.snapshot.sealer, clock)
        self.memory = Memory(self.shared)
        self.rates = RateLimiter(clock, self.shared if config.workers > 1 or config.state else None)
        self.strangers = Strangers(config.workers, clock)
        self.open_calls: OpenCalls[Relay] = OpenCalls()  # those with a verified token
        self.is_stopping = False
        self.budget = Budget()
        self.workers = workers or Workers(config, clock)
        self.nursery = Nursery(
            lambda fields: self.in_force.recorder.event("launch", fields),
            lambda text, secret: self.in_force.snapshot.inspector.excerpt(text, secret),
            lambda: self.in_force.snapshot.config.private_paths,
        )
        self.claims = LRUCache[object, Claims](MAX_REMEMBERED_NAMES, lambda claims: claims.size)
        self._keys, self._log = keys, log
        self._definitions = DefinitionCache(control)
        self.in_force: InForce = self.reconcile(config, None)

    def reconcile(self, config: Config, previous: InForce | None) -> InForce:
        """Makes a configuration ready, reusing what it shares with the previous one. It may block."""
        kept: dict[str, tuple[object, Any]] = {}

        def keep(name: str, settings: object, make: Callable[[], T]) -> T:
            old = previous.kept.get(name) if previous else None
            kept[name] = old if old and old[0] == settings else (settings, make())
            return kept[name][1]  # type: ignore[no-any-return]

        snapshot, recorder = Snapshot(config, self._keys), Recorder(config, self._log)
        signer = signer_of(config, self._keys)
        upstreams = {
            name: repr(getattr(it.upstream, "command", it.upstream)) for name, it in config.routes.items()
        }
        joined = [set(endpoint.routes) for endpoint in config.endpoints.values()]
        imitations = keep("imitations", (upstreams, joined), partial(Imitations, upstreams, joined))
        servers, catalogues = {}, {}
        for name, route in config.routes.items():
            identity = (route.upstream, route.credential)
            wire = (route.timeouts.connect, config.limits.header_bytes, _files(route.tls))
            transport = keep(
                f"transport {name}",
                (*identity, wire if isinstance(route.upstream, str) else None),
                partial(transport_of, name, route, config.limits, self.clock, self.nursery, self.workers.own),
            )
            source: Callable[[], CredentialSource] = (
                partial(PersonalCredentials, name, route, lambda: self.in_force.connections)
                if route.connects
                else partial(Credentials, route, signer, self.clock)
            )
            issuing = (*identity, route.tls, signer and signer.key_set)
            credentials = keep(f"credentials {name}", issuing, source) if route.credential else source()
            servers[name] = Server(route, transport, credentials, config.limits)
            sightings = keep(f"sightings {name}", identity, partial(Sightings, self.clock))
            catalogues[name] = Catalogue(
                snapshot.routes[name], sightings, self.control, recorder, self._definitions, imitations
            )
        waits_for_deep = any(route.wait_for_deep for route in config.routes.values())
        deep = keep("deep", config.deep, partial(_deep_scan, config)) if waits_for_deep else None
        verifier = verifier_of(config, self._keys, self.clock, previous.verifier if previous else None)
        return InForce(
            snapshot,
            Site(config, signer),
            recorder,
            verifier,
            servers,
            catalogues,
            deep,
            kept,
            self.shared,
            self.memory,
        )

    def install(self, ready: InForce) -> None:
        """Puts it in force. Calls in progress keep the servers that they are talking to."""
        before, self.in_force = {server.transport for server in self.in_force.servers.values()}, ready
        for transport in before - {server.transport for server in ready.servers.values()}:
            transport.close()


def _files(tls: ClientTls | None) -> list[bytes]:
    """The certificates' contents, so that a reload after renewing them takes them up."""
    return [path.read_bytes() for path in (tls.ca_file, tls.cert_file, tls.key_file) if path] if tls else []


def _deep_scan(config: Config) -> DeepScan:
    from detectors.deep import DeepScanner

    return DeepScanner(config.deep).scan_json
