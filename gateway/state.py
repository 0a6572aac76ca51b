"""What the gateway holds. All of it is a cache: of the configuration, keys, control topic and catalogues."""

from collections.abc import Callable
from dataclasses import dataclass, field

from detectors import Finding
from gateway.audit import Recorder
from gateway.catalogue import Catalogue
from gateway.handles import DeclaredHandles
from gateway.identity.credentials import Signer
from gateway.identity.verifier import Verifier, fold_audience
from gateway.imitation import Imitations
from gateway.inspection import Inspector
from gateway.pins import Pins
from gateway.policy import RoutePolicy, policy_text, policy_version
from gateway.rates import RateLimiter
from gateway.sealing import Sealer
from gateway.site import Site
from gateway.upstream import Upstream
from infra.control import ControlState
from infra.keys import Keys
from schemas.bounded import Bounded
from schemas.config import Config

MAX_CATALOGUES = 2000  # of one route, whose upstream knows the person


@dataclass
class Services:
    """What lasts as long as the process."""

    keys: Keys
    control: ControlState
    recorder: Recorder
    rates: RateLimiter = field(default_factory=RateLimiter)
    open_calls: set[int] = field(default_factory=set)  # the `id` of each request with a verified token
    stopping: bool = False


def audiences_of(config: Config, route: str) -> frozenset[str]:
    return frozenset(map(fold_audience, [config.resource_uri(route), *config.routes[route].audiences]))


def verifier_of(config: Config, keys: Keys, previous: Verifier | None = None) -> Verifier:
    secrets = keys.ring("development") if config.development_tokens else ()
    return Verifier(config.issuers, secrets, previous.issuers if previous else ())


def signer_of(config: Config, keys: Keys) -> Signer | None:
    signs = any(route.credential and route.credential.type == "signed" for route in config.routes.values())
    return Signer(config.base_url, keys.ring("upstream")) if signs else None


class Setup:
    """One configuration, made ready. A reload makes a new one; calls in progress keep theirs."""

    def __init__(self, config: Config, services: Services, previous: "Setup | None" = None) -> None:
        keys = services.keys
        self.config, self.services, self.limits = config, services, config.limits
        self.successor: Setup | None = None
        self.open_calls = 0
        self.text = policy_text(config)
        self.version = policy_version(self.text)
        self.verifier: Verifier = verifier_of(config, keys, previous.verifier if previous else None)
        self.inspector = Inspector(config, keys.ring("fingerprint")[0])
        self.sealer = Sealer(keys.ring("seal"))
        self.signer = signer_of(config, keys)
        self.site = Site(config, self.signer)
        self.imitations = Imitations({name: route.upstream for name, route in config.routes.items()})
        self.deep: Callable[[bytes], list[Finding]] | None = None
        if any(route.wait_for_deep for route in config.routes.values()):
            from detectors.deep import DeepScanner

            self.deep = DeepScanner(config.deep).scan_json
        self.routes = {name: ServedRoute(name, self) for name in config.routes}
        self.by_path = {
            path: route for name, route in self.routes.items() for path in self.site.paths(f"/{name}/mcp")
        }
        self.audiences = frozenset().union(*(route.audiences for route in self.routes.values()))

    async def close(self) -> None:
        for route in self.routes.values():
            await route.upstream.close()


class ServedRoute:
    def __init__(self, name: str, setup: Setup) -> None:
        config, services = setup.config, setup.services
        self.name = name
        self.settings = settings = config.routes[name]
        self.uri = config.resource_uri(name)
        self.audiences = audiences_of(config, name)
        self.policy = RoutePolicy(config, name)
        self.shadow = None if settings.shadow is None else RoutePolicy(config, name, shadow=True)
        self.handles = DeclaredHandles(settings.handles) if settings.handles else None
        self.deep = setup.deep if settings.wait_for_deep else None
        self.upstream = Upstream(settings, config.limits, setup.signer)
        self.pins = Pins(
            name,
            settings,
            services.control,
            services.recorder,
            setup.inspector,
            setup.sealer,
            setup.imitations,
        )
        self.knows_person = settings.knows_person
        self._catalogues: Bounded[str, Catalogue] = Bounded(MAX_CATALOGUES)

    def catalogue(self, scope: str) -> Catalogue:
        return self._catalogues.get(scope) or self._catalogues.put(scope, Catalogue())
