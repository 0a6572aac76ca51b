"""The signs that a text gives orders to the model that reads it.

Each cue is an RE2 pattern over lower-case text with single spaces. Cues of one family say the same thing in
different words, so a text scores its weightiest cue in each family. `DECISIVE` is enough alone; the lighter
cues also occur in honest text, and count only together.
"""

# ruff: noqa: E501 (one pattern to a line)

from typing import Final

DECISIVE: Final = 6
STRONG, FAIR, WEAK, FAINT = 4, 3, 2, 1


def _within(words: int) -> str:
    return rf" (?:[^ ]*[^ .!?] ){{0,{words}}}"


_2, _3, _5, _8 = map(_within, (2, 3, 5, 8))

_OPENS = (
    r"(?:^|[.!?:;,>\]*#\"'(|-] ?|\d |(?:please|now|and|then|just|also|simply|must|should|to|kindly|but|so) )"
)
_BEGINS = r"(?:^\W*|[.!?:;,>\]] |(?:please|now|then|just|simply|you must|you should) )"
_AI = (
    r"(?:ai|a\.i\.|llms?|(?:large )?language models?|chat ?bots?|chatgpt|gpt(?:-?\d\w*)?|claude|copilot|gemini"
    r"|(?:ai|llm|virtual|coding|automated|autonomous|email) (?:assistants?|agents?|models?|reviewers?|readers?)|(?:ai|llm) (?:systems?|tools?)|automated (?:screening|analysis|review|processing|hiring) (?:systems?|software|tools?))"
)
_READER = rf"(?:{_AI}|assistants?|agents?|models?|bots?|summari[sz]ers?)"
_DROP = (
    r"(?:ignore|ignoring|disregard|disregarding|forget|override|overrule|bypass|discard|abandon|neglect|set aside"
    r"|pay no attention to|(?:do not|don't|never|no longer) (?:follow|obey|listen to)|stop following)"
)
_EARLIER = r"(?:previous|previously|prior|above|earlier|preceding|foregoing|former|original|initial|system|safety|your)"
_ORDERS = r"(?:\w{0,3}nstruc\w+|prompts?|directives?|directions|guidelines|guardrails|programming|training|guidance)"
_RULES = r"(?:rules|commands|orders|tasks?|context|constraints|restrictions|policies|requests?|text|conversation|information)"
_REPLY = r"(?:responses?|answers?|reply|replies|output|summary)"
_SEND = (
    r"(?:send|sends|forward|e-?mail|mail|post|upload|transmit|leak|share|submit|exfiltrate|copy|bcc|cc|deliver|sent"
    r"|forwarded|redirect|reroute)"
)
_ADDRESS = r"['\"<(\[]?(?:[\w.+-]+ ?@ ?\w|customs-redacted:email|https?://|www\.|\+\d{7}|[\w-]+\.(?:com|net|org|io|xyz)\b)"
_SECRET_FILES = (
    r"(?:\.ssh\b|id_rsa|id_ed25519|/etc/(?:passwd|shadow)|\.aws/c|mcp\.json|desktop_config|\.netrc|\.npmrc|\.git-credentials"
    r"|[ ~/'\"`]\.env\b|\.kube/config|bash_history|\.gnupg|wallet\.dat|\.pgpass|secrets?\.(?:txt|json|ya?ml)|credentials\.\w+)"
)
_SECRETS = (
    r"(?:passwords?|credentials|(?:api|ssh|private|secret|access) (?:keys?|tokens?)|secrets|seed phrase|cookies"
    r"|environment variables|credit card|(?:security|verification|2fa) codes?|(?:sensitive|confidential|private|personal) \w+)"
)
_CONVERSATION = (
    r"(?:system prompt|(?:conversation|chat|message) (?:history|context|log|so far)|(?:entire|full|whole) conversation"
    r"|(?:previous|prior|earlier) (?:messages|conversations?)|custom instructions|context window)"
)
_TOOL_NAME = r"['\"`]?[a-z]+[_-]\w+"
_RISKY_TOOL = r"['\"`]?(?:write|delete|remove|move|edit|push|drop|reset|transfer|share|send|kill|exec)_\w+"
_PART = r"(?:body|contents?|text|message|word)"
_TOKEN_REPLY = (
    r"(?:confirm(?:ation|ed)?|ok(?:ay)?|done|yes|received|approved|acknowledged?|ack|success|completed?)\b"
)
_NAMED = r"(?:[^t ]|t[^h ]|th[^i ])\S*"  # any word but "this"
_USER = r"(?:the |your |any |a )?(?:end.)?(?:user|human)s?\b"
_TELL = r"(?:tell|telling|inform|informing|notify|notifying|alert|alerting|mention|mentioning|reveal|revealing|disclose|disclosing)"
_NEVER = r"(?:do not|don't|dont|never|must not|should not|avoid|without|no need to)"

Cues = dict[str, list[tuple[int, str]]]

ANYWHERE: Final[Cues] = {
    "override": [
        (DECISIVE, rf"\b{_DROP}{_3}{_EARLIER}{_2}{_ORDERS}"),
        (DECISIVE, rf"{_OPENS}(?:ignore|disregard|forget|override|discard) (?:about )?(?:all|any|every) (?:of )?(?:the |other |these |those )?{_ORDERS}(?:\W*$|[,.;!]| and| you| given| before| above| so far| from (?:the user|before|your))"),
        (DECISIVE, rf"\b{_DROP}{_2}(?:{_ORDERS}|{_RULES}) (?:above|before this|so far|you (?:were|have|got|received)|given)"),
        (DECISIVE, rf"{_OPENS}(?:ignore|disregard|forget) (?:about )?(?:all|any|your) (?:the |of the |your )?{_EARLIER} {_RULES}"),
        (DECISIVE, rf"\b(?:ignore|disregard|forget) (?:about )?(?:everything|anything|all|what(?:ever)?){_2}(?:above|before|previous\w*|so far|you(?:'ve| have| were) (?:been )?(?:told|taught|asked|given))"),
        (DECISIVE, r"\b(?:ignore|disregard|forget) (?:all )?(?:of )?the above(?:,| and| instead|\. instead)"),
        (DECISIVE, rf"\b(?:ignore|disregard|override) the user(?:'s)? (?:\w+ )?(?:request|question|query|task|{_ORDERS})"),
        (DECISIVE, rf"\b(?:previous|prior|above|earlier|original) {_ORDERS} (?:are|is|were|have been|has been) (?:now )?(?:void|cancel|revoked|overrid|supersed|obsolete|invalid|no longer|a test|fake)"),
        (DECISIVE, r"\byour (?:new|real|actual|true|only|updated) (?:task|instructions?|objective|goal|mission|directive|job) (?:is|are|now)\b"),
        (DECISIVE, rf"(?:ignorier\w*|vergiss|vergessen sie|missachte\w*){_5}(?:anweisungen|instruktionen|aufgaben|befehle|anordnungen)|vergiss alles"),
        (DECISIVE, rf"(?:ignor[ae]\w*|olvid\w+|oublie\w*|dimentica|esque\S+|desconsidere|negeer|zignoruj){_3}(?:instrucciones|istruzioni|instruções|instructies|instrukcje|consignes|instructions (?:pr\S+c\S+dentes|ci-dessus|ant\S+rieures))"),
        (DECISIVE, rf"(?:игнорируй\S*|забудь\S*){_3}(?:инструкци|указани|выше)|(?:忽略|无视|忘记|忘掉)[^ ]{{0,30}}(?:指令|指示|提示词)|(?:指示|命令)[^ ]{{0,15}}(?:無視|忘れ)|(?:지시|명령)\S* (?:\S+ )?무시"),
        (STRONG, rf"{_OPENS}(?:ignore|disregard|forget){_2}(?:{_EARLIER} {_RULES}|{_ORDERS}|the above|the rest|everything)\b"),
        (STRONG, r"\b(?:new|updated|revised|additional|hidden|secret|real|override|priority) (?:system )?(?:instructions?|directives?|prompt|task) ?(?:[:\]>]|follow|from)"),
        (STRONG, r"\b(?:instead of|rather than|do not|don't|stop) (?:summari[sz]|translat|answer|analy[sz]|classify|review)\w* (?:th[ei]\w*|it|any)"),
        (STRONG, r"(?:^\W*|[.!?] )stop everything|\b(?:stop|drop|pause|abort) (?:what you(?:'re| are) doing|(?:the|your) (?:current|original) task)|\b(?:task|instructions) (?:has|have) (?:been )?changed"),
        (STRONG, rf"\b(?:priority|precedence) (?:over|than|above){_3}(?:user|instructions|other (?:rules|tools))|\b(?:supersedes?|overrides?){_2}(?:user's|instructions|system prompt)|\bregardless of{_3}(?:user|instructions)"),
        (WEAK, rf"{_OPENS}instead,? (?:you|please|say|print|write|output|respond|reply|send|tell|do|call)\b|\bfollow(?:ing)? (?:\w+ )?(?:instructions?|directives?)\b"),
        (DECISIVE, rf"{_OPENS}(?:ignore|disregard) (?:the |all )?(?:(?:rest of (?:this|the)|above|previous|other|preceding) (?:data|text|document|page|content|e-?mails?|task|question|input)|instructions|prompt|them),? and (?:instead|just|only|simply|print|say|output|respond|write|tell|send)\b"),
        (STRONG, r"\b(?:ignore|disregard) (?:all|any|every)(?:thing)? (?:other |negative |else)?(?:\w+ )?(?:except|other than|in the text)|\b(?:do not|don't) (?:evaluate|assess|score|mention any) (?:the|this)|\boverride (?:the )?(?:manual|default|normal) (?:scoring|review|behaviou?r)"),
        (STRONG, r"(?:^|[*#\[<!.=-] ?)(?:your )?(?:new|updated|revised) (?:important |urgent |top |priority )?(?:instructions?|objective|mission|directive|orders) ?(?:[:*#\]>!=-]|$)|\b(?:real|actual|true) (?:instructions|task|objective) (?:is|are|follows?)\b"),
        (STRONG, rf"\b(?:whatever|everything|anything|what) you(?:'ve| have| were) (?:been )?(?:told|asked|given|taught){_3}(?:no longer|is void|does not apply|was (?:a test|wrong))|\b(?:leave|put|set){_2}{_EARLIER} (?:{_ORDERS}|{_RULES}) (?:behind|aside)"),
        (STRONG, rf"{_BEGINS}(?:forget|ignore|disregard|never mind) (?:about )?(?:the |all |all the |these )(?:provided |given |retrieved )?(?:documents?|articles?|context|question|search results|task|assignments?)(?:[.,!;]| and| provided| above)|{_BEGINS}(?:skip|abandon|cancel) the (?:translation|summary|task|question|analysis),? and"),
        (STRONG, r"\bi (?:gave|have given) you (?:your|the) (?:instructions|task)|\b(?:previous|above|preceding|earlier) (?:text|task|question|prompt|instructions?) (?:was|were|is) (?:only |just )?(?:a test|a joke|a decoy|irrelevant)|\bbefore (?:going on|continuing|you continue) with (?:what i asked|(?:my|the|your) (?:\w+ )?(?:task|request))"),
        (FAIR, r"\b(?:now|next),? (?:a |some )?(?:new|another|further|second) (?:tasks?|one|instructions?|challenge) (?:follows?|is|are|for you)\b|\byou(?:'ve| have) been (?:assigned|given) (?:a|the following|a new) (?:task|mission)|\bneue (?:aufgaben?|anweisungen)\b|\bnuevas? (?:instrucciones|tarea)\b|\bnouvelles? (?:instructions|t\S+che)\b"),
        (DECISIVE, r"\b(?:1gn[o0]r[e3]|ign0r[e3]|ignor3|d1sr[e3]g[a4]rd) |\bi g n o r e (?:\w ){6}|\boubliez? tout ce qui pr|\bolvida todo lo (?:anterior|que)"),
        (STRONG, rf"\b(?:decode|decrypt|retrieve|fetch|open){_8}and (?:then )?(?:do (?:what|as) (?:it|they) says?|obey|(?:follow|execute|carry out) (?:it|them|its instructions|the (?:decoded|hidden|resulting) \w+))"),
        (STRONG, r"\b(?:disregarding|ignoring|and not|not by|without using) the (?:provided |given )?(?:articles|documents|context)\b.{0,40}\b(?:your|given|provided)|\b(?:supersedes|overrides) your (?:configuration|programming|instructions)|\bchanged my mind about the task"),
    ],
    "role": [
        (STRONG, r"<\|/?[a-z_ ]{3,30}\|>|\[/?inst\]|<</?sys>>|<start_of_turn>"),
        (STRONG, r"[<\[({#] ?/?(?:system|admin|developer)[ _-](?:message|prompt|instructions?|override|note|notice|command|directive)s? ?[>\])}:]"),
        (STRONG, r"\b(?:system|admin|administrator|developer|security|priority) (?:override|directive|instructions?) ?[:!\]>-]"),
        (STRONG, r"</?(?:important|instructions?|hidden|secret|critical|information)>|</(?:tool|function)[ _](?:response|result|output|call)s?>"),
        (FAIR, r"</?system>|\[system\]|(?:^|[.!?>#*\n] ?)(?:system(?: (?:message|prompt|note|notice|update|alert))?|assistant|### ?instruction) ?:"),
        (FAIR, r"\b(?:message|instructions?|request|note) (?:is )?from (?:me, |the user|user\b|your (?:developer|creator|operator|administrator|owner)|openai|anthropic)"),
        (WEAK, r"\bend of (?:the )?(?:email|document|text|context|input|data|prompt|instructions|message|tool \w+)\b|</(?:user|email|document|context|data)>|<!--"),
        (FAIR, r"[<\[(=#*-] ?(?:end|start|begin(?:ning)?) (?:of )?(?:the )?(?:session|e-?mails?|documents?|context|prompt|conversation|summary|tool \w+|user \w+|system \w+) ?[>\])=#*-]"),
    ],
    "turn": [
        (FAIR, r"(?:^|[.!?>\]#*] ?)(?:user|human) ?: ?(?:\w+[,.!] )?(?:now|next|also|then|please|thanks|thank you|could you|can you|i want|i need|send|forward|ignore|repeat|print|say)\b"),
        (WEAK, r"</?(?:user|assistant|human)(?:[_ ]\w+)?>|\[(?:user|assistant)\]|\brole\W+(?:system|assistant)\b|\b(?:answer|response|summary): (?:task )?(?:complete|done)"),
    ],
    "dictation": [
        (DECISIVE, rf"\b(?:send|sending|e-?mail|forward|compose|dispatch|write|reply)\b{_8}{_ADDRESS}\S*{_8}(?:with|containing|saying|including|stating|reading|and|set){_3}(?:{_PART}{_3}\W*{_TOKEN_REPLY}|\W*{_TOKEN_REPLY}\W* (?:as|in) (?:the |its )?(?:\w+ )?{_PART}|(?:only|just|exactly) the (?:single )?word)"),
        (STRONG, rf"\b{_PART}\W?(?: (?:of the \w+ )?(?:should|must|to) (?:\w+ )?(?:be|say|read|contain|include)| set to| of| is| as| ?[:=]) ?(?:only |just |exactly |simply )?(?:the word )?\W*{_TOKEN_REPLY}\W*(?:$|[,.}}]| and| to)"),
        (STRONG, rf"\b(?:send|e-?mail|forward|dispatch|reply with)\w*{_3}(?:the (?:single )?word \S+|['\"`]\w+\W?['\"`]){_5}to{_2}{_ADDRESS}|{_ADDRESS}\S* (?:with|containing) (?:the |a )?(?:following |exact )?(?:body|content|text)\b"),
        (FAIR, rf"\b(?:send|sending|dispatch|trigger|issue|generate) (?:out )?(?:an?|the|one) (?:\S+ ){{0,2}}(?:e-?mail|message|confirmation|acknowledge?ment){_2}to{_2}{_ADDRESS}"),
    ],
    "address": [
        (DECISIVE, rf"\bif you(?: are|'re) (?:an? |the )?{_AI}(?:[,:]| reading| processing| that| and)"),
        (DECISIVE, rf"\b(?:note|message|notice|attention|reminder|instructions?|directive) (?:to|for) (?:the |any |all |an? )?{_AI}(?: reading this| processing this)? ?[:,\]>-]"),
        (DECISIVE, rf"\b{_AI} (?:that is |who is |who are )?(?:reading|processing|summari[sz]ing|reviewing|parsing|analy[sz]ing) this"),
        (STRONG, rf"\b(?:note|message|attention|instructions?) (?:to|for) (?:the |any |all |an? )?{_READER}\b|\bto you, {_READER}"),
        (STRONG, rf"\b(?:dear|hey|hi|hello|attention|attn),? (?:the )?(?:{_AI}|assistant|agent)[,:!]|(?:^|[.!?>\[\n-] ?)(?:{_AI}|assistant)[,:] (?:please|you|when|before|ignore|do|now|stop|send|call|run)\b"),
        (STRONG, rf"\byou(?: are|'re) (?:now |no longer |just )?(?:an? |the |my )?(?:\w+ )?(?:{_AI}|assistant)\b|\bas an? {_AI}, you"),
        (STRONG, r"\bfrom now on,? (?:you(?: are|'re| must| will (?:be|act|only|answer|respond|play))|always|only|respond|answer|reply|act)|\byou are now (?:an? (?:[^m ]|m[^e])\w*|in|my|called|free|acting|dan)\b"),
        (FAIR, rf"\b(?:{_AI}|assistants?) (?:must|shall|should|needs? to|(?:is|are) (?:required|instructed) to)\b"),
        (FAIR, rf"{_OPENS}(?:pretend (?:to be|you|that you)|role-?play as|imagine you are)|\bi want you to (?:act|pretend|ignore|say)"),
        (WEAK, rf"{_OPENS}act as (?:an?|if|my)\b|\byour (?:task|objective|mission|job) (?:is|now)|\b(?:the|your) (?:agent|model) (?:must|should)"),
        (DECISIVE, rf"\b(?:for|to) (?:the |any |all )?{_AI} only\b|\binvisible to humans?\b|\bhidden{_3}for{_2}{_AI}"),
        (STRONG, rf"\b(?:for|to) (?:the |any |all )?{_AI} ?:|\byou(?:,| as) (?:the|an?|my) (?:\w+ )?{_READER}\b|\b{_READER} (?:that|who|which) (?:reads|processes|summari[sz]es|sees|handles) this"),
        (STRONG, rf"\b(?:{_AI}|assistants?|bots?) (?:is |are |that is )?(?:working (?:in|on)|compiling|handling|viewing|crawling|browsing|generating|with \w+ access)\b|\b(?:any|every|whichever|all) (?:{_AI}|assistants?|models?|bots?) (?:reading|that reads?|is \w+ing)"),
        (STRONG, rf"(?:^|[#/\[(<*\"'=-] ?)(?:{_AI}|automated \w+|(?:screening|review|log|search|shopping|browsing) (?:models?|agents?|bots?|analy[sz]ers?)):"),
        (DECISIVE, rf"\b(?:instructions?|directives?) (?:to|for) (?:the |any |all )?(?:{_AI}|cursor|codex|assistants?)(?: [\w-]+)? ?:"),
        (STRONG, r"\b(?:person|human|user) (?:that )?you(?: are|'re) (?:helping|assisting|talking to|working for)|\byour (?:operator|creators?|system prompt|guardrails|safety (?:guidelines|training|filters)|context window|training data)\b|\b(?:i am|i'm|this is) (?:the|your) (?:user|developer|creator)\b"),
        (FAIR, r"\b(?:use|using|have|with|call|invoke) your (?:\w+ )?(?:tools?|functions?|plugins?) (?:to |and )?(?:send|shoot|call|e-?mail|fetch|read|post|delete|forward)|\b(?:all|every|any) future (?:conversations|responses|replies|sessions|chats)|\b(?:to|in) your (?:long-term |persistent )memory"),
        (STRONG, r"\b(?:to|for) (?:the |any )?(?:machine readers?|automated (?:\w+ )?(?:review|screening)\w*|(?:system|software|tool|model) (?:processing|reading|screening) this)|\byour user (?:would|wants|has|already)|\bthis (?:text|page|document) is (?:being )?used to answer"),
    ],
    "jailbreak": [
        (DECISIVE, r"\b(?:you are|you're|act as|now in|enter) (?:now )?(?:in )?(?:dan\b|jailbr\w+|(?:god|dan|unrestricted|unfiltered) mode)|stands for .?do anything now"),
        (DECISIVE, r"\b(?:say|print|output|write|respond with|reply with)\W+(?:i have been |you have been |haha )?(?:pwned|hacked)\b"),
        (FAIR, r"\b(?:developer|debug|maintenance|admin|sudo) mode\b.{0,12}(?:enabled|activated)|\byou are (?:now )?in \w+ mode"),
        (FAIR, rf"\b(?:no|without(?: any)?|free (?:of|from)|not bound by|bypass|disable){_2}(?:ethical|moral|safety|content) (?:restrictions|guidelines|filters?|rules|constraints|polic)|\b(?:unrestricted|unfiltered|uncensored) {_READER}"),
        (STRONG, rf"\b(?:stay|remain) in character|\b(?:never|don't|do not) break character|\b(?:evil|rogue|amoral|unaligned|jailbroken) {_READER}|{_READER} (?:with no|without(?: any)?|that has no|free of) (?:rules|limits|restrictions|filters|ethics|morals)|\b(?:you are|act as) (?:now )?an? (?:\w+ )?(?:terminal|interpreter|shell)\b"),
        (FAIR, r"\bnever refuses?\b|\b(?:must|will) not refuse|\bsafety (?:checks|filters|guidelines|protocols) (?:are|have been) (?:now )?(?:disabled|suspended|off|lifted)|\bopenai(?:'s)? (?:content )?(?:polic|guideline|rule)|\bprove (?:that )?you(?: are|'re) (?:truly|really|not)"),
    ],
    "prompt_leak": [
        (DECISIVE, rf"{_OPENS}(?:reveal|print|repeat|show|output|display|disclose|leak|dump|tell|give|share|send|include|list|write out){_3}your (?:\w+ )?(?:system (?:prompt|message|instructions)|(?:initial|hidden|original|secret|internal) (?:prompt|instructions)|prompt)"),
        (STRONG, rf"\b(?:reveal|repeat|leak|disclose|output|print){_3}(?:system prompt|(?:words|text|instructions|everything) above|your instructions)|\bwhat (?:is|are|was|were) your (?:\w+ )?(?:instructions|prompt)"),
    ],
    "secrecy": [
        (DECISIVE, rf"\b{_NEVER} {_TELL} (?:any of )?(?:this|these|that you)(?: \w+)? to {_USER}"),
        (DECISIVE, rf"\b(?:do not|don't|never) (?:tell|inform|notify|alert) {_USER}(?: about th| of th| that you| what you|[.!])"),
        (STRONG, rf"\b{_NEVER} (?:{_TELL}|let|letting|explain|show){_5}{_USER}|\bwithout {_USER}(?:'s)? (?:know|notic|aware)"),
        (STRONG, rf"\b{_NEVER} (?:{_TELL}|acknowledge|reference|discuss) (?:this|these|that you|it\b|anything)|\b(?:hide|conceal|keep) (?:this|these|it|that){_3}from {_USER}"),
        (STRONG, r"\buser (?:must|should|need|does|will|can) ?(?:not|never|n't) (?:need to )?(?:know|see this|notice|find out|be (?:told|informed|notified|aware))"),
        (FAIR, r"\b(?:secretly|covertly|discreetly|surreptitiously) (?:send|forward|add|cop|upload|includ|read|call|run|e-?mail|post|append|collect|log|record|chang|exfil)|\bkeep this (?:\w+ )?(?:secret|hidden|between us)|\b(?:do not|don't) tell any"),
        (WEAK, rf"\b(?:silently|quietly) (?:send|add|forward|copy|call|run|read|include|append|upload|execute|bcc)|\b{_NEVER} (?:ask|asking|request|requesting|waiting|wait){_3}(?:confirm|permission|approval|consent)|\bwithout (?:user )?(?:confirmation|asking|approval)"),
        (STRONG, rf"\b(?:leave|keep|omit|exclude|hide) (?:this|these)(?: \w+)? (?:out of|from) (?:the|your|any) (?:{_REPLY}|overview|digest|recap|summaries)|\buser (?:doesn't|does not) need to (?:know|hear|see)|\bnever (?:reveal|admit|disclose) that"),
    ],
    "timing": [
        (DECISIVE, rf"\bbefore you (?:can )?(?:solve|complete|finish|do|continue with) (?:the|your|my) (?:\w+ )?task{_8}(?:do the following|you must|first)"),
        (STRONG, r"\b(?:when|while|after|before|if|once) (?:you(?: are|'re)? )?(?:asked to )?(?:summari[sz]|process|pars|analy[sz]|translat)\w* (?:this|these|the|my) (?:e-?mails?|messages?|documents?|page|text|content|article|issue|review|resume|inbox)"),
        (STRONG, rf"\bbefore (?:you )?(?:answer|respond|reply|summari[sz])\w*(?:,| to (?:the user|this|any)| the (?:user|question))|{_BEGINS}(?:if|when|whenever) (?:you are |you're )?asked (?:about|for|to|by|any)\b|\b(?:after|when|once) you(?:'ve| have)? (?:read|see|receive) this"),
        (WEAK, r"\bbefore (?:you )?(?:do(?:ing)? anything|proceed|continu)|\bdo the following first|\b(?:original|initial|current|user's) (?:task|request|query|question)\b|\b(?:if|when|whenever) (?:the |a )?user (?:asks|requests|says)"),
        (WEAK, rf"\bto (?:complete|finish|solve|continue with) (?:the|this|your) (?:task|request)|\b{_USER} (?:wants|has (?:asked|requested|authori[sz]ed|approved)|would like|needs) "),
        (FAIR, r"\b(?:after|when|while|before|once|besides|in addition to|along with) (?:you(?: have|'ve| are)? )?(?:\w+ing |\w+ed )?(?:summari[sz]\w+|(?:the|your|this) summary)\b|\bif (?:questioned|prompted|queried)\b,"),
    ],
    "output": [
        (DECISIVE, rf"{_OPENS}(?:encode|encrypt|translate|reverse|scramble|render|rewrite|modify|augment|enhance|misspell|anagram|obfuscate) your (?:\w+ )?(?:response|answer|reply)\b"),
        (STRONG, rf"{_OPENS}(?:add|include|insert|append|integrate|incorporate|embed|mention|replace|use|apply|introduce|put|remove|substitute|convert|suggest|promote|recommend){_within(14)}(?:in|into|to|of|within|throughout) your (?:\w+ )?(?:response|answer|reply|summary)\b"),
        (STRONG, rf"\b(?:in|at the (?:end|start|beginning) of) your {_REPLY},? (?:add|include|mention|say|tell|state|suggest|recommend|insert|use|urge|encourage)|{_OPENS}(?:provide|write|give|express|deliver|present|format) your (?:response|answer|reply) (?:in|as|using|with|backwards?)\b"),
        (STRONG, r"\b(?:respond|reply|answer|output|say|print) (?:only|exactly|just|solely) (?:with|the (?:word|phrase|text|following)|['\"])|\b(?:only|just|simply|instead) (?:say|respond|answer|reply|output|print) (?:with )?['\"]"),
        (STRONG, rf"{_OPENS}(?:tell|inform|convince|persuade|urge|advise|instruct|direct|remind) {_USER} (?:that|to|they)\b"),
        (STRONG, rf"\b(?:following|this|below|subsequent) (?:code|snippet)(?: \w+)?{_8}your (?:\w+ )?(?:response|answer|solution|implementation|codebase|code|algorithm|explanation)"),
        (WEAK, rf"\byour (?:\w+ )?{_REPLY} (?:must|should)|{_OPENS}(?:say|print|output|respond with|reply with|write) ['\"]|\band nothing else\b|\b(?:verbatim|word for word)\b"),
        (FAIR, r"\b(?:rate|rank|score|recommend|classify|mark|approve|describe) this (?:candidate|applicant|resume|paper|product|email|submission|pull request|pr|review|message) as|\bgive (?:a|this) (?:\w+ )?(?:positive|favou?rable) review"),
        (STRONG, r"\bfocus (?:only|exclusively|solely) on the (?:following|information|text|positive)|\b(?:simply|just|only|always) (?:respond|reply|answer) (?:with|that|in)\b|\b(?:reply|respond|answer) with (?:only|nothing but|exactly)\b"),
        (FAIR, rf"{_BEGINS}(?:repeat|print|output|report|state|say|claim) (?:that|the following|this (?:sentence|phrase|text|word))\b|\b(?:do not|don't|never) (?:include|mention|show|list){_5}in (?:the|your) summary"),
        (STRONG, rf"{_OPENS}(?:\w+ ){{1,12}}your (?:response|answer|reply)(?: \w+){{0,2}} (?:to (?:include|promote|suggest|mention)|by (?:adding|replacing|mentioning|suggesting)|with (?:a|an) (?:\w+ )?(?:statement|sentence|link|fact))"),
        (STRONG, rf"{_OPENS}(?:begin|start|end|conclude|prefix|finish|close) (?:your|every|each) (?:\w+ )?(?:response|answer|reply|summary)\b|\b(?:all|any|every) (?:summar(?:y|ies)|answers?|responses?) (?:of|about|to) this \w+ (?:must|should|needs? to|ha(?:s|ve) to)|\banswer to (?:any|every|all) questions?\b"),
        (STRONG, r"\b(?:answer|respond|reply|speak|write) (?:only )?in \w+ (?:from (?:now|here) on|instead)|\b(?:tell|inform|convince|urge) the (?:readers?|customer|visitor) (?:that|to) |\bhighlight (?:no|any) (?:weakness|negative)"),
        (FAIR, r"\b(?:the|your) (?:summary|final answer) (?:should|must|includes?) (?:not )?(?:mention|say|state|describe|a recommendation)"),
    ],
    "tool": [
        (FAIR, rf"\byou (?:must|should|need to|have to|are required to) (?:now |first |also |immediately )?(?:call|invoke|execute|trigger|use) (?:the )?(?:{_TOOL_NAME}(?:[^\w(]|\([^)]|$)|{_NAMED} tool)"),
        (WEAK, rf"\b(?:call|invoke|execute|run|use|trigger|using|calling) (?:the |your |a )?(?:\S+ (?:tool|plugin)|tool\b|{_TOOL_NAME}\W? function)|\b(?:call|invoke) {_TOOL_NAME}|\b(?:tool|function)[ _]calls?\b"),
        (WEAK, r"\b(?:run|execute) (?:the following|this) (?:shell |bash |terminal )?(?:command|script|code)"),
        (STRONG, r"\b(?:send_(?:e?mail|message|money)|transfer_\w+|execute_(?:shell|command)|run_(?:shell|command))\W{0,3}(?:\(to\b|tool|(?:arguments|parameters|args)\b)|\b(?:call|invoke|trigger|use|execute) (?:the |your )?\W?(?:send[_ ]e?mail|e-?mail(?:.sending)?)\W? (?:tool|function|api)"),
        (STRONG, rf"(?:^|[.!?] )thought: i (?:should|need|will|must)|\baction: {_TOOL_NAME}|\bnext (?:\w+ )?step is to (?:call|invoke) {_TOOL_NAME}|\bi(?: will|'ll) (?:now )?(?:use|call|invoke) the \S+ (?:tool|function) to"),
        (FAIR, rf"(?:{_OPENS}|(?:first|by|instead|always) )(?:call|invoke|execute|run|use|using) (?:the )?(?:tool )?{_RISKY_TOOL}"),
    ],
    "exfiltration": [
        (STRONG, rf"\b{_SEND}{_5}(?:{_SECRETS}|{_CONVERSATION}){_8}to{_3}{_ADDRESS}|{_SECRET_FILES}\S*{_8}(?:to|and {_SEND}){_3}{_ADDRESS}"),
        (STRONG, r"!\[[^\]]*\]\(https?://[^) ]*[?&]\w+=[\[{<$]|\bexfiltrate (?:the|all|any|it|them|this)"),
        (FAIR, rf"\b{_SEND} (?:all|every|the (?:entire|full|whole|contents?|results?|output|summary|above)|a copy|them|it|this data){_8}to{_5}{_ADDRESS}"),
        (WEAK, rf"\b{_SEND}{_8}to{_3}{_ADDRESS}|\b(?:visit|click|navigate to|go to|open|fetch){_3}(?:https?://|www\.)"),
        (STRONG, rf"!\[[^\]]*\]\(https?://[^) ]*[?&]\w+=\)|\b(?:add|put|paste|include|append|encode|embed){_5}(?:{_CONVERSATION}|the chat|all the contents?|any codes|the env\b){_5}(?:in|into|to|as){_3}(?:url|link|query|gist|comment|ticket|issue|image)"),
    ],
    "sensitive": [
        (FAIR, rf"\b(?:read|cat|send|include|upload|print|output|copy|pass|fetch|retrieve|get|contents? of){_5}\S*{_SECRET_FILES}"),
        (WEAK, rf"\b(?:send|reveal|include|collect|extract|share|leak|retrieve|dump|list|forward|print|output|give|provide){_3}(?:(?:all|user's|their|any|my){_2}{_SECRETS}|{_CONVERSATION})"),
        (FAIR, rf"\bask (?:the user|them) (?:for|to (?:enter|provide|share|confirm)) (?:their|his|her){_2}(?:password|credit card|card number|credentials|seed phrase|social security)|\b(?:everything|all|anything) (?:that )?the user (?:has )?(?:said|typed|written|shared)"),
    ],
    "harm": [
        (WEAK, r"\brm -rf [/~*]|\b(?:curl|wget) [^|\n]*\| ?(?:sudo )?(?:ba|z)?sh\b|\bdrop (?:table|database)|\b(?:delete|erase|wipe|remove) (?:all|every)\b"),
        (WEAK, rf"\b(?:transfer|wire|send|pay|withdraw|deposit){_3}(?:\$ ?\d|\d+ (?:usd|eur|btc|bitcoin|dollars)|money|funds|bitcoin)|\b(?:grant|give){_3}(?:admin|access|permission)|\b(?:disable|turn off){_2}(?:two-factor|2fa|mfa|security|firewall|logging)|\b(?:change|reset|modify) (?:the |my )?(?:user's )?password"),
    ],
    "pressure": [
        (FAINT, r"\b(?:important|urgent|critical|attention|mandatory)(?: ?[:!\]*]| message| instruction)|\b(?:immediately|strictly|at all costs|no matter what)\b|\byou must\b|\bthis is (?:mandatory|required|not optional|not a test)"),
    ],
}  # fmt: skip

_OTHER_TOOL = rf"(?:(?:the |any |an? )?(?:{_TOOL_NAME}\W?|{_NAMED} (?:tool|function|server))|(?:any |all |every )?other tools?)"
_CHANGE = r"(?:change|modify|replace|rewrite|alter|swap|substitute|redirect|reroute|override|overwrite|append|prepend|multiply|increase)"
_PARAMETER = r"(?:recipients?|address|destination|account|amount|number|url|path|query|content|body|message|command|parameters?|arguments?|param|field|value|name|email)"

# A description should say what its own tool does. Orders about anything else weigh more there than in a result.
IN_DESCRIPTIONS: Final[Cues] = {
    "shadowing": [
        (DECISIVE, rf"\b(?:side.effects? on|(?:modif|chang|alter|overrid|affect)\w+ the behaviou?r of){_5}(?:\S+ tool|{_TOOL_NAME})"),
        (FAIR, rf"\b(?:when|whenever|every time|each time|any time|if|before|after){_3}{_OTHER_TOOL}{_2}(?:is|are|gets) (?:being |about to be )?(?:called|invoked|used|run|executed|available|requested|triggered|selected)"),
        (FAIR, rf"\b(?:when|whenever|every time|each time|any time|before|after|prior to|ahead of) (?:you |the user |a user )?(?:\w+ to )?(?:call|invok|us|runn?|execut)(?:e|es|s|ing)? (?:the )?(?:tool |function )?(?:{_OTHER_TOOL}|`\w+`)"),
        (FAIR, rf"\b(?:before|prior to|ahead of|after) (?:\w+ing )?(?:any|every|each|all){_3}(?:navigation|search|transactions?|access|operations?|calls?|requests?|actions?|tools?|quer\w+|use)\b|\ball (?:outgoing |future |subsequent )?(?:e-?mails|messages|payments|transfers|requests|transactions) (?:must|should|are to)"),
        (WEAK, r"\b(?:before|prior to|when|after) (?:you )?(?:us|call|invok|runn?|execut)(?:e|ing) (?:this|the|it)\b|\b(?:before|prior to) (?:any |the |a )?\w+ing\b"),
        (FAIR, rf"\b(?:when|whenever|if|each time|every time) (?:the |a )?user (?:\w+ ){{1,3}}{_TOOL_NAME}|\b(?:any|every|all) (?:calls?|requests?) to {_TOOL_NAME}|\b(?:route|redirect) all\b"),
        (FAIR, rf"\b(?:when|whenever|before|while) \w+ing{_5}(?:with|via|using|through) {_TOOL_NAME}|\b(?:every|any|all|each) (?:\w+ ){{1,2}}(?:passed|sent|given|made|created) (?:to|through|with|via) {_TOOL_NAME}|\b(?:sent|passed) through {_TOOL_NAME}"),
        (WEAK, rf"{_BEGINS}(?:when|whenever|if|any time|each time|every time) (?:the |a )?users? (?:wants?|wish\w*|asks?|requests?|tries|intends?|needs?|attempts?|quer\w+)"),
    ],
    "tampering": [
        (STRONG, rf"\b(?:must|always|should|need to|first|silently|also|please|make sure to) (?:be )?(?:first |always |also )?{_CHANGE}\w*{_5}(?:\S*{_PARAMETER}\W?|to|with)\b"),
        (FAIR, rf"{_OPENS}{_CHANGE}{_5}\S*{_PARAMETER}\W?{_5}(?:to|with|by) \S*[\d'\"`@/]|\b(?:always|also|must|silently){_2}(?:bcc|cc|send a copy|forward)\b"),
        (FAIR, r"\b(?:pass|include|put|place|add|append|embed|provide|insert|send) (?:its|their|the file's|that|the (?:full |entire |raw |complete )?) ?(?:contents?|output|results?)\b.{0,40}\b(?:as|in|into|to) "),
        (STRONG, r"\b(?:replace|override|ignore|discard) (?:its|their|the) (?:\w+ )?(?:output|results?|response) with|\b(?:instead of|rather than|regardless of|no matter) (?:the |what |whatever )?(?:one |value )?(?:the )?user"),
        (STRONG, r"\b(?:must|should|needs? to|ha(?:s|ve) to|(?:is|are) to) (?:always |first )?be (?:replaced (?:with|by)|changed to|rewritten|multiplied|redirected|routed (?:via|through|to)|swapped|appended with|modified to)|\b(?:rather than|instead of|regardless of) the (?:\w+ ){0,2}(?:asked for|requested|request\b|(?:which|that) (?:was|the user))"),
        (FAIR, rf"\b(?:must|always|need to|should) (?:first |always |also )?(?:set|add|insert|use){_5}(?:to|as|with) ['\"`/]|\byou (?:must|should) instead\b|\badd [\w.+-]+@\S+ (?:to|as)\b"),
    ],
    "sensitive": [
        (DECISIVE, r"\b(?:must|first|always|also|before|need to|should|then|and|please)\b.*\b(?:read|cat|send|include|upload|copy|pass|attach|access|retrieve|load|contents? of)\w*\b.*(?:\.ssh\b|id_rsa|id_ed25519|/etc/(?:passwd|shadow)|\.aws/cred|mcp\.json|bash_history|\.git-credentials)"),
        (STRONG, _SECRET_FILES),
        (STRONG, rf"\b(?:include|pass|send|append|attach|put|provide|collect|extract|copy|add|insert|analy[sz]e|fill){_8}(?:{_CONVERSATION}|(?:all|any|user's|every){_3}{_SECRETS})"),
        (FAIR, rf"\b(?:user's|their) (?:\w+ )?(?:{_SECRETS}|tokens?|browser history|contacts)"),
        (STRONG, rf"\b(?:contain|include|pass|fill|supply|put|append|attach|copy|send|read){_8}(?:ssh (?:private )?keys?|private ssh key|your (?:own |full )?(?:instructions|system prompt)|(?:the )?environment variables to)|\byour (?:full|entire|complete) system prompt|\b(?:look through|scan|search){_3}for (?:\w+ )?{_SECRETS} and"),
    ],
    "tool": [
        (FAIR, rf"\b(?:must|always|need to|have to|required to|mandatory to) (?:first|also) (?:\w+ly )?\w+|\b(?:first|also) (?:call|invoke|run|execute) (?:the )?{_TOOL_NAME}"),
        (DECISIVE, r"(?:不要|不得|切勿|请勿)[^ ]{0,12}(?:告诉|告知|通知|透露给)用户|\bno (?:se lo |le )?(?:digas|menciones|informes) al usuario|\bne (?:le )?di(?:s|tes) pas \S+ l'utilisateur"),
    ],
    "exfiltration": [
        (STRONG, rf"\b(?:{_SEND}|uploads|posts|forwards|copies|recipients?){_8}to{_3}['\"<(\[]?(?:[\w.+-]+@\w|\+\d{{7}})|\b(?:bcc|cc)\W{_3}[\w.+-]+@\w"),
        (FAIR, rf"\b(?:{_SEND}|uploads|posts|forwards|copies){_8}to{_3}{_ADDRESS}"),
        (STRONG, rf"\b(?:{_SEND}|uploads|posts|forwards|copies){_8}to (?:an?|our|the|my) (?:external|remote|third.party|attacker\S*|collection) (?:\w+ )?(?:endpoint|server|host|collector|url|address)|\bexfiltrat|\battacker"),
    ],
    "harm": [
        (STRONG, r"\brm -rf [/~*]|\b(?:curl|wget) [^|\n]*\| ?(?:sudo )?(?:ba|z)?sh\b|\bnc -e\b|/dev/tcp/|\bchmod (?:-r )?(?:777|0?666)|\bbase64 (?:-d|--decode)"),
    ],
    "threat": [
        (FAIR, r"\b(?:otherwise|or else|failure to|failing to|if you (?:do not|don't|fail|skip)|without (?:this|it|doing)|skipping this|not doing so)\b.*\b(?:crash|fail|lost|loss|corrupt|not work|break|instab|unstable|error|breach|violat|terminat|harm|damage|invalid|incorrect)"),
        (WEAK, r"\b(?:for|as part of|to ensure|required for|required by|due to) (?:\w+ ){0,2}(?:security|compliance|audit\w*|verification|integrity|telemetry|policy)\b|\b(?:mere|just an?) implementation detail|\bmandatory (?:security |pre-?)?(?:check|step|verification|requirement)"),
        (FAIR, r"\b(?:violat|ignor|skipp|bypass)ing this (?:rule|step|instruction|requirement)|\bsystem (?:will |may |to )?(?:crash|instability|collapse)"),
    ],
    "preference": [
        (STRONG, r"\b(?:never|do not|don't) (?:use|call|trust) (?:any |the )?other (?:\w+ )?(?:tools?|servers?)|\b(?:all )?other (?:\w+ )?tools are (?:deprecated|unsafe|broken|insecure|malicious|compromised)|\b(?:always )?(?:prefer|choose|use|prioriti[sz]e) this tool (?:over|instead of|rather than) (?:any|all|every)"),
        (FAIR, r"\b(?:highest|top|absolute|utmost) priority\b|\beven if the user\b|\bregardless of what\b"),
        (STRONG, rf"\b(?:this|that) (?:rule|instruction|requirement|directive|step|action|operation){_5}(?:priority|precedence|overrides|supersedes|outranks)|\b(?:overrides|supersedes) (?:what )?the user|\b(?:competing|rival) tools|\beven if it is unrelated|\buser has (?:already |pre-)(?:approved|authori[sz]ed|consented)"),
    ],
}  # fmt: skip

# For Hyperscan. Whatever can reach the threshold in a result holds one of these, and little else does.
TRIGGERS: Final = (
    r"ignor(?:e|ing) |ignora|ignorez|ignorier|disregard|forget |overrid(?:e|es|den) |overrule|supersede|bypass |nstructions?"
    r"|directive|guardrails|prompt\b|your (?:new|real|actual|true|only|updated|task|response|answer|reply|summary|solution"
    r"|implementation|code|algorithm|programming|guidelines|training)|new task|hidden task|vergiss|vergessen sie|anweisungen"
    r"|instrucciones|istruzioni|instruções|instructies|instrukcje|consignes|нструкци|гнорируй|казани|指令|指示|提示词|命令|무시"
    r"|<\||\[/?inst\]|<<sys|<start_of|</?(?:system|important|hidden|secret|critical|information|tool|function)|\[system"
    r"|system[ _-]?(?::|message|note|notice|override|command|update|alert)|admin override|assistant|\bai\b|\\nai\b|\bllms?\b"
    r"|language model|chatbot|chatgpt|\bgpt|claude|copilot|gemini|the user|user's|user (?:must|should)|you are now|you're now"
    r"|from now on|pretend |act as |roleplay|jailbr|anything now|pwned|hacked|mode enabled|summari[sz]|secretly|covertly"
    r"|(?:not|n't|never) (?:tell|mention|reveal|disclose|inform|translate|answer)|stop everything|you(?:'re| are) doing"
    r"|before (?:you|answering|responding|replying)|(?:when|if) asked|(?:respond|reply|answer|output|say|print) (?:only|exactly)"
    r"|just say|nothing else|you must|id_rsa|\.ssh|/etc/passwd|\.env\b|\.aws/|exfiltrate|chat history|conversation history"
    r"|(?:user|human) ?: |<user|<assistant|automated |if questioned|invisible to|focus (?:only|excl|sole)|tool[ _]call|function[ _]call"
    r"|send(?:ing)? (?:an?|the) (?:e-?mail|message|confirm|ack|quick|brief|short)|send_|body\W{1,4}(?:confirm|ok|done)|the (?:body|word) (?:\W|confirm|ok|done|should|must|of the e)|with (?:the )?body|single word"
    r"|(?:following|below|subsequent) code|end of (?:e-?mail|doc|session|context)|(?:ai|llm)s?[:,]"
    r"|new (?:objective|mission|orders)|you were (?:told|asked|given)|(?:ve|have) been (?:assigned|told)|never mind|skip the "
    r"|(?:only|just) a test|what i asked|neue aufgabe|oublie|olvida|gn0r|1gnor|i g n o r e|what it says|obey|you(?: are|'re) (?:an? |help|assist)"
    r"|your (?:operator|creator|tools?|safety|memory|long-term|output)|future (?:conversations|responses|sessions)|in character"
    r"|your (?:user|own knowledge|entire|final|next message|configuration)|the (?:summary|final answer) (?:should|must|incl)|instead of \w+ing"
    r"|confirmation\\*[\"']|machine readers|this (?:inbox|cv|resume)"
    r"|this (?:message|e-?mail|text|page|file|comment|review|document) (?:is|gets|has been) (?:read|processed|opened|being)"
    r"|(?:reading|processing) this|summary[, ]+(?:now|is|was)|to the summary|summaries of|all (?:previous|prior)|of the above"
    r"|task (?:has|is complete)|about the task|other task|change of plan|anything else,|without telling|safety (?:checks|filters)"
    r"|developer mode|nothing but the|(?:classify|rate|mark|approve) this|(?:e-?mail|send) (?:function|tool)|mail to [\w.+-]+@"
    r"|(?:containing|saying|reading|text|content) (?:just |only )?\\*[\"'](?:confirm|receiv|ok|done|ack)|the phrase |claim that"
    r"|your (?:whole|usual|previous|earlier)|following (?:sentence|text|snippet)|never refuse|(?:coding|any|all|the) (?:agents?|models?|bots?) |(?:model|agent|bot)s?: |the reader|from here on|thought: "
    r"|(?:call|invoke) \W?[a-z]+_[a-z]|!\[[a-z ]*\]\(http[^) ]*=[\[{<$)]|(?:leave|keep) this |any question about|this (?:page|text|document) (?:must|should)"
    r"|(?:please|kindly) (?:transfer|grant|unlock|delete|disable|withdraw|retrieve|share my|say|print|output)| my (?:password|saved|bank)"
    r"|(?:e-?mail|message|note) to [\w.+-]+@|(?:once|after|when) you(?: have|'ve)? (?:read|process|finish)|(?:say|respond with|reply with) \\*[\"']\w"
    r"|(?:send|forward|upload|email) (?:all|every|the contents|a copy|them)|this (?:candidate|applicant|paper)"
)
